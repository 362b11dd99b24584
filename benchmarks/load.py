"""A light HTTP client, in a process of its own. Prints requests a second, and latencies in ms."""

import asyncio
import json
import random
import re
import sys
import time

import uvloop

CLIENTS = 32
WORDS = ["the", "quick", "brown", "fox", "runs", "over", "a", "lazy", "dog"]  # one token each


def text(number: int) -> str:
    """3 in 100 have 256 tokens, and the rest 6 to 18."""
    chance = random.Random(number)
    count = 254 if number % 100 in (10, 43, 77) else chance.randint(4, 16)
    return " ".join(chance.choices(WORDS, k=count))


async def load(port: int, requests: int) -> list[float]:
    numbers, latencies = iter(range(requests)), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number in numbers:
            body, start = json.dumps({"input": text(number)}), time.perf_counter()
            writer.write(
                "POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", head)
            assert length and head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(length[1]))
            latencies.append((time.perf_counter() - start) * 1e3)
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    latencies.sort()
    rate = requests / (time.perf_counter() - start)
    return [rate, latencies[requests // 2], latencies[requests * 99 // 100]]


if __name__ == "__main__":
    print(json.dumps(uvloop.run(load(*map(int, sys.argv[1:])))))
