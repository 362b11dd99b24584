// Many producers, streams, cancellations and shutdowns against the core's queue logic, for the
// sanitizers. The streams are fakes, so it needs neither CUDA nor Python.
#include <poll.h>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "stress.h"
#include "sync/counters.h"
#include "sync/pollers.h"
#include "sync/stream_waiter.h"

using namespace aiotensor;

namespace {

constexpr int kRounds = 40, kStreams = 4, kProducers = 6, kFences = 400;
constexpr Status kOutOfMemory = 2, kFault = 700;

// Work is a count. An event is the count at which it was recorded.
struct Device {
  std::mutex mutex;
  long queued = 0, done = 0;
  bool faulted = false;

  long launch() {
    std::lock_guard lock(mutex);
    return ++queued;
  }
  void advance(bool fault) {
    std::lock_guard lock(mutex);
    faulted |= fault;
    if (!faulted && done < queued) done += (queued - done + 1) / 2;
  }
  Status status(long point) {
    std::lock_guard lock(mutex);
    return done >= point ? kDone : faulted ? kFault : kPending;
  }
};

std::atomic<long> live_events{0}, live_streams{0};

class FakeStream : public Stream {
 public:
  explicit FakeStream(std::shared_ptr<Device> device) : device_(std::move(device)) {
    ++live_streams;
  }
  ~FakeStream() override { --live_streams; }

  bool capturing() override { return ++capture_checks_ % 3 == 0; }
  Status query() override { return device_->status(queued()); }
  Status record(Event& event) override {
    if (++attempts_ % 16 == 0) return kOutOfMemory;
    ++live_events;
    event = new long(queued());
    return kDone;
  }
  Status query(Event event) override { return device_->status(*static_cast<long*>(event)); }
  void release(Event event) override {
    --live_events;
    delete static_cast<long*>(event);
  }

 private:
  long queued() {
    std::lock_guard lock(device_->mutex);
    return device_->queued;
  }
  const std::shared_ptr<Device> device_;
  int attempts_ = 0, capture_checks_ = 0;  // a stream waiter records on one thread at a time
};

struct Queue {
  std::shared_ptr<Device> device;
  std::shared_ptr<StreamWaiter> waiter;
};

struct Wait {
  std::shared_ptr<Latch> latch;
  std::vector<std::pair<std::shared_ptr<Device>, long>> covers;
  bool cancelled;
};

// Sleeps until there are tokens, as an event loop does.
void run_loop(Mailbox& mailbox, InlinePoller& poller) {
  pollfd watched[] = {{mailbox.fileno(), POLLIN, 0}, {poller.fileno(), POLLIN, 0}};
  while (!mailbox.wait(Seconds(0))) {
    require(poll(watched, 2, 30'000) > 0, "a loop is woken");
    if (watched[1].revents) poller.poll();
  }
}

void produce(std::vector<Queue> queues, unsigned seed) {
  std::mt19937 chance(seed);
  const bool as_loop = seed % 3 == 0, polls_inline = seed % 3 != 1;
  const auto mailbox = make<Mailbox>(as_loop);
  InlinePoller poller(as_loop);
  std::map<Token, Wait> waits;
  int wanted = 0;
  for (Token token = 0; token < kFences; ++token) {
    Wait wait{make<Latch>(), {}, chance() % 4 == 0};
    std::vector<std::shared_ptr<Latch>> parts;
    for (auto count = 1 + chance() % 2; count > 0; --count) {
      const Queue& queue = queues[chance() % kStreams];
      wait.covers.emplace_back(queue.device, queue.device->launch());
      if (auto latch = queue.waiter->place()) parts.push_back(latch);
      if (chance() % 8 == 0) queue.waiter->poll();
    }
    wait.latch->follow(parts);
    wait.latch->notify(mailbox, token);
    if (polls_inline) poller.watch(*wait.latch);
    wait.latch->notify(make<Mailbox>(token % 2), token + kFences);  // a loop that has closed
    wait.cancelled ? wait.latch->forget(token) : void(++wanted);
    waits.emplace(token, std::move(wait));
  }
  queues.clear();             // the stream waiters may now be left to the pollers
  if (seed % 5 == 0) return;  // a shutdown, with waits pending
  while (wanted > 0) {
    as_loop ? run_loop(*mailbox, poller) : poller.wait(*mailbox, Seconds(30));
    const std::vector<Token> tokens = mailbox->take();
    require(!tokens.empty(), "no wait is lost");
    for (const Token token : tokens) {
      const auto entry = waits.extract(token);
      require(!entry.empty(), "no wait ends twice");
      const Wait& wait = entry.mapped();
      wanted -= !wait.cancelled;
      require(wait.latch->status() != kPending, "a posted wait has its outcome");
      for (const auto& [device, point] : wait.covers) {
        require(wait.latch->status() == kFault || device->status(point) == kDone, "none is early");
      }
    }
  }
}

void run_round(unsigned round) {
  std::vector<Queue> queues;
  std::vector<std::shared_ptr<Device>> devices;
  const Pollers pollers(Seconds(round % 2 ? 1e-5 : 1e-2));
  for (int i = 0; i < kStreams; ++i) {
    const auto device = devices.emplace_back(std::make_shared<Device>());
    queues.push_back(
        {device, make<StreamWaiter>(std::make_unique<FakeStream>(device), 1 + 8 * i, pollers)});
  }
  std::vector<std::thread> producers;
  for (unsigned i = 0; i < kProducers; ++i) {
    producers.emplace_back(produce, queues, round * kProducers + i);
  }
  queues.clear();
  const auto deadline = std::chrono::steady_clock::now() + Seconds(60);
  for (unsigned step = 0; live_streams > 0; ++step) {
    require(std::chrono::steady_clock::now() < deadline, "every waiter ends");
    devices[step % kStreams]->advance(round % 3 == 0 && step == 10);
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  for (std::thread& producer : producers) producer.join();
  while (counters::waiter_threads() > 0) {
    require(std::chrono::steady_clock::now() < deadline, "every poller ends");
    std::this_thread::yield();
  }
}

}  // namespace

int main() {
  for (unsigned round = 0; round < kRounds; ++round) run_round(round);
  stress_mailbox();
  stress_staging();
  require(live_events == 0, "every event is released");
  require(counters::pending_waits() == 0, "the counts balance");
  std::printf("%ld waits slept\n", static_cast<long>(counters::finished_waits()));
}
