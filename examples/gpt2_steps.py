"""DistilGPT2 as the step of a `StreamBatcher`, with a KV cache that is indexed by slot.

No step reads from the device. Each sequence's last token stays there, and its position is counted
on the host. So the next step can be launched while this one runs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache

import aiotensor

MODEL = "distilbert/distilgpt2"
CONTEXT = 1024  # tokens


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    temperature: float


Sequences = list[aiotensor.StreamSequence[Prompt]]


class SlotCache(Cache):
    """Keys and values by layer, slot and position. The mask hides what a slot held before."""

    def __init__(self, config: Any, slots: int, device: str) -> None:
        super().__init__(layers=[])
        heads = config.n_head
        shape = (config.n_layer, 2, slots, heads, CONTEXT, config.n_embd // heads)
        self._memory = torch.zeros(shape, device=device)

    def select(self, slots: torch.Tensor, positions: torch.Tensor, length: int) -> None:
        """Says where the next call's tokens go, and how many positions it reads."""
        self._slots, self._positions, self._length = slots, positions, length

    def update(self, *arguments: Any, **_: Any) -> Any:
        keys, values, layer = arguments
        gathered = []
        for memory, new in zip(self._memory[layer], (keys, values), strict=True):
            memory[self._slots[:, None], :, self._positions] = new.transpose(1, 2)
            gathered.append(memory[:, :, : self._length].index_select(0, self._slots))
        return gathered


class Writer:
    def __init__(self, device: str, slots: int = 32) -> None:
        self.device = device
        self.slots = slots
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
        self.model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
        self.model.to(device)
        self.end_token: int = self.model.config.eos_token_id
        self._cache = SlotCache(self.model.config, slots, device)
        self._last_tokens = torch.zeros(slots, dtype=torch.long, device=device)

    def step(self, sequences: Sequences) -> torch.Tensor:
        """Returns each sequence's next token. Those that have just joined are last in the list."""
        running = [sequence for sequence in sequences if sequence.steps > 0]
        new = sequences[len(running) :]
        states = [self._decode(running)] if running else []
        if new:
            states.append(self._prefill(new))
        logits = self.model.lm_head(torch.cat(states))
        tokens = self._sample(logits, [sequence.item.temperature for sequence in sequences])
        self._last_tokens[self._slots_of(sequences)] = tokens
        return tokens

    def is_last(self, _: aiotensor.StreamSequence[Prompt], token: torch.Tensor) -> bool:
        return int(token) == self.end_token

    def _prefill(self, sequences: Sequences) -> torch.Tensor:
        """Reads whole prompts. Their padding comes after them, so no real token sees it."""
        prompts = [sequence.item.tokens for sequence in sequences]
        width = max(map(len, prompts))
        tokens = self._upload([prompt + [0] * (width - len(prompt)) for prompt in prompts])
        positions = torch.arange(width, device=self.device).expand_as(tokens)
        states = self._forward(self._slots_of(sequences), tokens, positions, width)
        ends = self._upload([len(prompt) - 1 for prompt in prompts])
        return states[torch.arange(len(prompts), device=self.device), ends]

    def _decode(self, sequences: Sequences) -> torch.Tensor:
        """Reads the token that each sequence got in the step before."""
        slots = self._slots_of(sequences)
        places = [len(sequence.item.tokens) + sequence.steps - 1 for sequence in sequences]
        tokens, positions = self._last_tokens[slots, None], self._upload(places)[:, None]
        return self._forward(slots, tokens, positions, max(places) + 1)[:, 0]

    def _forward(
        self, slots: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor, length: int
    ) -> torch.Tensor:
        self._cache.select(slots, positions, length)
        is_visible = torch.arange(length, device=self.device) <= positions[:, None, :, None]
        output = self.model.transformer(
            tokens, cache=self._cache, attention_mask=is_visible, position_ids=positions
        )
        states: torch.Tensor = output.last_hidden_state
        return states

    def _sample(self, logits: torch.Tensor, temperatures: list[float]) -> torch.Tensor:
        tokens = logits.argmax(dim=1)
        warm = [row for row, temperature in enumerate(temperatures) if temperature >= 1e-3]
        if warm:
            rows = self._upload(warm)
            chances = (logits[rows] / self._upload(temperatures)[rows, None]).softmax(dim=1)
            tokens[rows] = chances.multinomial(1)[:, 0]
        return tokens

    def _slots_of(self, sequences: Sequences) -> torch.Tensor:
        return self._upload([sequence.slot for sequence in sequences])

    def _upload(self, numbers: list[Any]) -> torch.Tensor:
        # A copy from ordinary memory would wait here for the step before this one.
        pinned = torch.tensor(numbers, pin_memory=self.device.startswith("cuda"))
        return pinned.to(self.device, non_blocking=True)
