"""A pytest plugin that reads a help desk's exported tickets, and its bot's replies."""


class Tickets:
    name = "helpdesk"

    def claims(self, row):
        return "ticket" in row and "customer_wrote" in row

    def read(self, rows):
        for row in rows:
            yield {"id": row["ticket"], "turns": row["customer_wrote"], "queue": row["queue"]}


class BotReplies:
    def claims(self, reply):
        return isinstance(reply, dict) and "bot_says" in reply

    def read(self, reply):
        calls = [{"name": step["do"], "arguments": step["with"]} for step in reply["steps"]]
        return {"answer": reply["bot_says"], "tool_calls": calls}


def pytest_oloproof_dataset_formats():
    return [Tickets()]


def pytest_oloproof_reply_readers():
    return [BotReplies()]
