#include "sync/staging.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <system_error>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "sync/pollers.h"

namespace aiotensor {
namespace {

// A downloading thread takes this many neighbouring chunks at once, so two threads seldom fault in
// one huge page. An uploading thread takes one, so that all of them finish together.
constexpr std::size_t kChunksPerDownloadClaim = 4;
// Keeps all the threads together from filling the stream's queue, which would block the loop's
// small copies.
constexpr std::size_t kMaxCopiesPerChunk = 32;
constexpr Address kHugePage = 2 << 20;

// What passes through a buffer at one time: part of a large span, or several small ones.
struct Chunk {
  struct Run {
    Address address;
    std::size_t size;
  };
  // Where the buffer's bytes are, in order. The rows of a batch are one run on the device.
  std::vector<Run> on_host, on_device;
};

std::vector<Chunk> split_into_chunks(const std::vector<Span>& spans, std::size_t buffer_size) {
  std::vector<Chunk> chunks;
  std::size_t room = 0;
  for (const Span& span : spans) {
    for (std::size_t offset = 0; offset < span.size;) {
      if (room == 0 || chunks.back().on_device.size() == kMaxCopiesPerChunk) {
        chunks.emplace_back();
        room = buffer_size;
      }
      const std::size_t size = std::min(room, span.size - offset);
      Chunk& chunk = chunks.back();
      chunk.on_host.push_back({span.host + offset, size});
      if (span.continues && !chunk.on_device.empty()) {
        chunk.on_device.back().size += size;
      } else {
        chunk.on_device.push_back({span.device + offset, size});
      }
      offset += size;
      room -= size;
    }
  }
  return chunks;
}

// Most of a download's time would go to page faults in its fresh result. A huge page takes one
// fault where ordinary pages take 512.
void prefer_huge_pages([[maybe_unused]] const Span& span) {
#ifdef __linux__
  const Address start = (span.host + kHugePage - 1) / kHugePage * kHugePage;
  const Address stop = (span.host + span.size) / kHugePage * kHugePage;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

// One call of stage(). The threads share only the two atomics, and never the same chunk or buffer.
class Staging {
 public:
  Staging(CopyStream& stream, Direction direction, std::vector<Chunk> chunks)
      : stream_(stream), direction_(direction), chunks_(std::move(chunks)) {}

  // One thread's work.
  void run(Address first_buffer, Address second_buffer) {
    const PreciseSleeps precise;
    const std::size_t claim = direction_ == Direction::kUpload ? 1 : kChunksPerDownloadClaim;
    Slot older{first_buffer}, newer{second_buffer};
    while (status_ == kDone) {
      const std::size_t first = unclaimed_.fetch_add(claim);
      const std::size_t stop = std::min(first + claim, chunks_.size());
      if (first >= stop) break;
      for (std::size_t index = first; index < stop; ++index) {
        finish(older);
        start(older, chunks_[index]);
        std::swap(older, newer);
      }
    }
    finish(older);
    finish(newer);
  }

  Status status() const { return status_; }

 private:
  // A buffer, and the chunk that the device is copying to it or from it.
  struct Slot {
    Address buffer;
    const Chunk* chunk = nullptr;
    Stream::Event copied = nullptr;
  };

  void start(Slot& slot, const Chunk& chunk) {
    const bool uploads = direction_ == Direction::kUpload;
    if (uploads) copy_host_side(slot.buffer, chunk);
    Address staged = slot.buffer;
    for (const auto& [address, size] : chunk.on_device) {
      note(uploads ? stream_.copy(address, staged, size) : stream_.copy(staged, address, size));
      staged += size;
    }
    slot.chunk = &chunk;
    if (stream_.record(slot.copied) != kDone) slot.copied = nullptr;
  }

  void finish(Slot& slot) {
    if (!slot.chunk) return;
    note(wait_for(slot.copied));
    if (slot.copied) stream_.release(slot.copied);
    if (direction_ == Direction::kDownload) copy_host_side(slot.buffer, *slot.chunk);
    slot.chunk = nullptr;
  }

  void copy_host_side(Address staged, const Chunk& chunk) const {
    for (const auto& [address, size] : chunk.on_host) {
      if (direction_ == Direction::kUpload) {
        copy_on_host(staged, address, size);
      } else {
        copy_on_host(address, staged, size);
      }
      staged += size;
    }
  }

  // With no event, because there was no memory for one, it waits for the whole stream.
  Status wait_for(Stream::Event event) {
    const Time start = Clock::now();
    for (;;) {
      const Status status = event ? stream_.query(event) : stream_.query();
      if (status != kPending) return status;
      std::this_thread::sleep_for(poller_nap(Clock::now() - start, Seconds(0)));
    }
  }

  void note(Status status) {
    if (status != kDone) status_ = status;
  }

  CopyStream& stream_;
  const Direction direction_;
  const std::vector<Chunk> chunks_;
  std::atomic<std::size_t> unclaimed_{0};
  std::atomic<Status> status_{kDone};
};

}  // namespace

Status stage(CopyStream& stream, Direction direction, const std::vector<Span>& spans,
             const std::vector<Address>& buffers, std::size_t buffer_size) {
  if (direction == Direction::kDownload) {
    for (const Span& span : spans) prefer_huge_pages(span);
  }
  Staging staging(stream, direction, split_into_chunks(spans, buffer_size));
  std::vector<std::thread> helpers;
  try {
    for (std::size_t index = 2; index + 1 < buffers.size(); index += 2) {
      helpers.emplace_back(&Staging::run, &staging, buffers[index], buffers[index + 1]);
    }
  } catch (const std::system_error&) {  // the threads that did start take all the chunks
  }
  staging.run(buffers.at(0), buffers.at(1));
  for (std::thread& helper : helpers) helper.join();
  return staging.status();
}

void copy_on_host(Address to, Address from, std::size_t size) {
  if (size) std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), size);
}

}  // namespace aiotensor
