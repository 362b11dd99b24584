"""Serves sentence embeddings at OpenAI's /v1/embeddings, in batches of like length."""

import argparse
import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, Literal

import prometheus_client
import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect
from transformers import AutoModel, AutoTokenizer

import aiotensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # for one text: what the model was made for
MAX_TEXTS = 256
MAX_BODY = 1 << 20  # bytes

to_json = TypeAdapter(dict[str, Any]).dump_json  # far quicker at floats than the json module


class Embedder:
    def __init__(self, device: str) -> None:
        self.device = device
        self.model = AutoModel.from_pretrained(MODEL).to(device)
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]

    def __call__(self, texts: list[list[int]]) -> torch.Tensor:
        width = max(map(len, texts))
        rows = [ids + [-1] * (width - len(ids)) for ids in texts]
        # A copy from ordinary memory would wait here for the batch before this one.
        padded = torch.tensor(rows, pin_memory=self.device.startswith("cuda"))
        padded = padded.to(self.device, non_blocking=True)
        mask = padded >= 0
        states = self.model(padded.clamp(min=0), attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(dim=1))


def make_batcher(embedder: Embedder, max_queue: int = 1024) -> aiotensor.Batcher[list[int]]:
    return aiotensor.Batcher(
        embedder, max_size=64, cost=len, max_cost=4096, max_queue=max_queue, split_on_error=True
    )


class Query(BaseModel):
    input: str | list[str]
    model: str = MODEL
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Literal[384] | None = None


def make_app(embedder: Embedder, batcher: aiotensor.Batcher[list[int]], timeout: float) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with aiotensor.counters.add_backend(aiotensor.counters.PrometheusBackend(registry)):
            async with batcher:  # on SIGTERM, uvicorn finishes its requests and then leaves this
                yield

    app, registry = FastAPI(lifespan=lifespan), prometheus_client.CollectorRegistry()
    app.add_exception_handler(HTTPException, error_response)

    async def embed(texts: list[list[int]]) -> list[torch.Tensor]:
        try:
            async with asyncio.TaskGroup() as group:  # if one text fails, the rest are withdrawn
                tasks = [group.create_task(batcher.submit(ids, timeout=timeout)) for ids in texts]
        except ExceptionGroup as errors:
            if errors.subgroup(aiotensor.OverloadedError):
                raise HTTPException(503, "the server is overloaded", {"Retry-After": "1"}) from None
            if errors.subgroup(TimeoutError):
                raise HTTPException(504, f"no result within {timeout} s") from None
            raise
        return [task.result() for task in tasks]

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        query = await read_query(request)
        texts = await tokenize(embedder, query)
        vectors = await while_connected(request, embed(texts))
        data = [
            {"object": "embedding", "index": index, "embedding": encode(vector, query)}
            for index, vector in enumerate(vectors)
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, texts)))
        body = {"object": "list", "data": data, "model": MODEL, "usage": usage}
        return Response(to_json(body), media_type="application/json")

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


async def read_query(request: Request) -> Query:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                raise HTTPException(413, f"the body is over {MAX_BODY} bytes")
        query = Query.model_validate_json(body)
    except ClientDisconnect:
        raise HTTPException(499, "the client has gone") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{(*first['loc'], 'body')[0]}: {first['msg']}") from None
    if query.model not in (MODEL, MODEL.partition("/")[2]):
        raise HTTPException(404, f"the only model here is {MODEL}")
    return query


async def tokenize(embedder: Embedder, query: Query) -> list[list[int]]:
    strings = [query.input] if isinstance(query.input, str) else query.input
    if not 0 < len(strings) <= MAX_TEXTS or not all(strings):
        raise HTTPException(400, f"input: give 1 to {MAX_TEXTS} texts, none of them empty")
    if sum(map(len, strings)) < 4000:
        texts = embedder.tokenize(strings)
    else:
        texts = await asyncio.to_thread(embedder.tokenize, strings)
    for index, ids in enumerate(texts):
        if len(ids) > MAX_TOKENS:
            raise HTTPException(
                400, f"input {index} has {len(ids)} tokens: the most is {MAX_TOKENS}"
            )
    return texts


async def while_connected(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """A server does not cancel a handler whose client has left, so this does."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(499, "the client has gone")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def encode(vector: torch.Tensor, query: Query) -> list[float] | str:
    if query.encoding_format == "float":
        return vector.tolist()
    return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()


async def error_response(_: Request, error: Any) -> Response:
    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
    body = {"error": {"message": error.detail, "type": kind, "param": None, "code": None}}
    return JSONResponse(body, error.status_code, error.headers)


def main() -> None:
    present = torch.accelerator.current_accelerator(check_available=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", default=str(present or "cpu"))
    parser.add_argument("--timeout", type=float, default=30, help="seconds for a request")
    options = parser.parse_args()
    embedder = Embedder(options.device)
    app = make_app(embedder, make_batcher(embedder), options.timeout)
    uvicorn.run(app, host=options.host, port=options.port)  # on uvloop, since it is installed


if __name__ == "__main__":
    main()
