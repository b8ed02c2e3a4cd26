"""What every tool evaluates: N distinct two-turn scripts, against an assistant that only waits."""

import json
import os
import time

DELAY = float(os.environ["DELAY"])
CONCURRENCY = int(os.environ["CONCURRENCY"])


def rows():
    with open("cases.jsonl") as file:
        return [json.loads(line) for line in file]


def ask(text):
    if DELAY:
        time.sleep(DELAY)
    return f"Noted: {text}"


async def ask_async(text):
    if DELAY:
        import asyncio

        await asyncio.sleep(DELAY)
    return f"Noted: {text}"
