"""What every tool evaluates: N distinct two-turn scripts, against an assistant that only waits."""

import atexit
import json
import os
import random
import time

DELAY = float(os.environ["DELAY"])
CONCURRENCY = int(os.environ["CONCURRENCY"])
PASS_RATE = float(os.environ.get("PASS_RATE", 1))

asked = []
if PASS_RATE < 1:
    atexit.register(lambda: print("started", sum("order" in text for text in asked)))


def rows():
    with open("cases.jsonl") as file:
        return [json.loads(line) for line in file]


def ask(text):
    if DELAY:
        time.sleep(DELAY)
    if PASS_RATE < 1:
        asked.append(text)
        if random.random() > PASS_RATE:
            return "Pardon?"
    return f"Noted: {text}"


async def ask_async(text):
    if DELAY:
        import asyncio

        await asyncio.sleep(DELAY)
    return f"Noted: {text}"
