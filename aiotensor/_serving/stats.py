"""What a batcher has done."""

from dataclasses import dataclass


@dataclass
class BatcherStats:
    """What a batcher's `stats` returns: totals since it was entered, with times in seconds.

    Printing it gives a summary. For a `StreamBatcher`, a request is a stream and a batch is a step.
    Warm-up calls are not counted.

    Attributes:
        max_size: The most items in a batch.
        queued: Requests that are waiting now.
        completed: Requests that got their result.
        failed: Requests that got an error.
        rejected: Requests that found the queue full.
        expired: Requests whose time ran out, and sessions that were idle for too long.
        cancelled: Requests whose caller left.
        batches: Calls of the function, retries included.
        batched: The items in those calls, without padding.
        cost: The sum of those items' costs.
        padded_cost: That sum, with each batch padded to its size and to its costliest item.
        dequeued: Requests that have left the queue for a batch.
        queue_time: The time that those requests spent in the queue.
        host_time: Time spent collating, uploading and in the function, which is all of a CPU
            model's time.
        device_time: Time with a batch launched, and its results not yet ready.
        oldest_running: The age of the oldest unfinished batch now, or 0.
        running: A `StreamBatcher`'s sequences that have a slot now.

    Example:
        async with aiotensor.Batcher(list) as batcher:
            await batcher.submit(1)
        assert batcher.stats().completed == 1
    """

    max_size: int
    queued: int = 0
    completed: int = 0
    failed: int = 0
    rejected: int = 0
    expired: int = 0
    cancelled: int = 0
    batches: int = 0
    batched: int = 0
    cost: float = 0
    padded_cost: float = 0
    dequeued: int = 0
    queue_time: float = 0
    host_time: float = 0
    device_time: float = 0
    oldest_running: float = 0
    running: int = 0

    @property
    def fill(self) -> float:
        """The mean batch, as a share of `max_size`."""
        return self.batched / (self.batches * self.max_size or 1)

    @property
    def padding_waste(self) -> float:
        """The share of the padded cost that was padding."""
        return 1 - self.cost / self.padded_cost if self.padded_cost else 0.0

    def __str__(self) -> str:
        counts = ("completed", "failed", "rejected", "expired", "cancelled", "queued")
        per_request, per_batch = 1e3 / (self.dequeued or 1), 1e3 / (self.batches or 1)
        return (
            f"requests: {', '.join(f'{getattr(self, name):,} {name}' for name in counts)}\n"
            f"batches: {self.batches:,}, {self.fill:.0%} full, {self.padding_waste:.0%} padding\n"
            f"mean time: {self.queue_time * per_request:.2f} ms in the queue, "
            f"{self.host_time * per_batch:.2f} ms on the host, "
            f"{self.device_time * per_batch:.2f} ms on the device"
        )
