"""Streams text from DistilGPT2 as server-sent events, and stops when the client leaves."""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiotensor

MODEL = "distilbert/distilgpt2"
CONTEXT = 1024  # tokens


class Query(BaseModel):
    prompt: str = Field(min_length=1, max_length=20_000)
    max_tokens: int = Field(50, ge=1, le=CONTEXT)
    temperature: float = Field(0.8, ge=0, le=2)


class Writer:
    def __init__(self, device: str) -> None:
        self.device = device
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
        self.model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
        self.model.to(device)

    def step(
        self, tokens: torch.Tensor, cache: Any, temperature: float
    ) -> tuple[torch.Tensor, Any]:
        output = self.model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        logits = output.logits[:, -1]
        if temperature < 1e-3:
            return logits.argmax(dim=1, keepdim=True), output.cache
        return (logits / temperature).softmax(dim=1).multinomial(1), output.cache

    @aiotensor.isolated  # so that inference mode is this request's alone
    async def events(self, prompt: list[int], query: Query) -> AsyncIterator[str]:
        """A disconnect cancels this at an `await`, and so no further step is run."""
        decoder, cache = DecodeStream(skip_special_tokens=True), None
        with torch.inference_mode():
            tokens = await aiotensor.to_device(torch.tensor([prompt]), self.device)
            for _ in range(query.max_tokens):
                tokens, cache = await aiotensor.run_in_worker(
                    self.step, tokens, cache, query.temperature
                )
                token = await aiotensor.item(tokens)
                if token == self.model.config.eos_token_id:
                    break
                if text := decoder.step(self.tokenizer, token):  # none in the midst of a character
                    yield f"data: {json.dumps({'text': text})}\n\n"
        yield "data: [DONE]\n\n"


def make_app(writer: Writer) -> FastAPI:
    app = FastAPI()

    @app.exception_handler(RequestValidationError)
    async def explain(_: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI's own handler repeats the input, and fails if that is not valid text.
        first = error.errors()[0]
        return JSONResponse({"detail": f"{first['loc'][-1]}: {first['msg']}"}, 422)

    @app.post("/generate")
    async def generate(query: Query) -> StreamingResponse:
        [encoding] = await asyncio.to_thread(writer.tokenizer.encode_batch, [query.prompt])
        if len(encoding) + query.max_tokens > CONTEXT:
            raise HTTPException(400, f"{len(encoding)} tokens and max_tokens are over {CONTEXT}")
        return StreamingResponse(writer.events(encoding.ids, query), media_type="text/event-stream")

    return app


def main() -> None:
    present = torch.accelerator.current_accelerator(check_available=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", default=str(present or "cpu"))
    options = parser.parse_args()
    app = make_app(Writer(options.device))
    uvicorn.run(app, host=options.host, port=options.port, limit_concurrency=64)


if __name__ == "__main__":
    main()
