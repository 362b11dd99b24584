// Staged copies of random sizes, on several threads, against a stream that copies as late as it
// can.
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <vector>

#include "stress.h"
#include "sync/staging.h"

using namespace aiotensor;

namespace {

constexpr Status kOutOfMemory = 2, kFault = 700;
constexpr std::size_t kBufferSize = 256;

// It makes one copy for each query. An event is the number of copies that were queued before it.
class LazyStream : public CopyStream {
 public:
  explicit LazyStream(long fault_at) : fault_at_(fault_at) {}

  bool capturing() override { return false; }
  Status copy(Address to, Address from, std::size_t size) override {
    std::lock_guard lock(mutex_);
    queue_.push_back([=] { copy_on_host(to, from, size); });
    ++queued_;
    return kDone;
  }
  Status record(Event& event) override {
    std::lock_guard lock(mutex_);
    if (queued_ % 7 == 0) return kOutOfMemory;
    event = new long(queued_);
    return kDone;
  }
  Status query() override { return advance(nullptr); }
  Status query(Event event) override { return advance(static_cast<long*>(event)); }
  void release(Event event) override { delete static_cast<long*>(event); }

  bool faulted() const { return done_ == fault_at_; }

 private:
  Status advance(const long* point) {
    std::lock_guard lock(mutex_);
    if (!queue_.empty() && !faulted()) {
      queue_.front()();
      queue_.pop_front();
      ++done_;
    }
    if (faulted()) return kFault;
    return done_ >= (point ? *point : queued_) ? kDone : kPending;
  }

  const long fault_at_;
  std::mutex mutex_;
  std::deque<std::function<void()>> queue_;
  long queued_ = 0, done_ = 0;
};

using Bytes = std::vector<char>;

Address address_of(Bytes& bytes) { return reinterpret_cast<Address>(bytes.data()); }

}  // namespace

void stress_staging() {
  for (unsigned round = 0; round < 60; ++round) {
    std::mt19937 chance(round);
    const Direction direction = round % 2 ? Direction::kUpload : Direction::kDownload;
    std::vector<Bytes> hosts(80), devices(80), memory(2 + 2 * (round % 4), Bytes(kBufferSize));
    std::vector<Span> spans;
    for (std::size_t i = 0; i < hosts.size(); ++i) {
      const std::size_t size = chance() % (i < 10 ? 3000 : 6);
      for (std::size_t byte = 0; byte < size; ++byte) {
        hosts[i].push_back(static_cast<char>(chance()));
        devices[i].push_back(static_cast<char>(chance()));
      }
      spans.push_back({address_of(hosts[i]), address_of(devices[i]), size});
    }
    std::vector<Address> buffers;
    for (Bytes& buffer : memory) buffers.push_back(address_of(buffer));

    const std::vector<Bytes> expected = direction == Direction::kUpload ? hosts : devices;
    LazyStream stream(round % 5 == 0 ? 20 : -1);
    const Status status = stage(stream, direction, spans, buffers, kBufferSize);
    require(status == (stream.faulted() ? kFault : kDone), "a fault is reported");
    require(status == kFault || (hosts == expected && devices == expected), "every byte arrives");
  }
}
