#include "backend/races/page_watch.h"

#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <vector>

namespace pinion::races::page_watch {
namespace {

using Kind = Hold::Kind;

// For which there is room from the start, as a loan may be made in any signal's handler.
constexpr size_t kUsualEntries = 8192;
// A page may also hold data that the host is free to use. It is then opened for one instruction at
// a time, and after this many, until rearm().
constexpr int kMostSteps = 65536;

struct Entry {
  uint64_t id;
  intptr_t start;  // of whole pages
  intptr_t end;
  Kind kind;
  bool is_opening = false;  // a loan that the signal handler has made
};

// Never destroyed, as other threads may outlive static destructors.
struct State {
  std::mutex mutex;  // guards all below, and is never held while a protected page is used
  std::vector<Entry> entries;
  uint64_t changes = 0;  // also gives the ids
  int steps = 0;
  struct sigaction earlier_fault{};
  struct sigaction earlier_trap{};
};

State& state = *new State;
std::atomic<Listener> the_listener = nullptr;
std::atomic<bool> has_openings = false;
// No page outside these has been watched since start().
std::atomic<intptr_t> lowest = INTPTR_MAX;
std::atomic<intptr_t> highest = 0;

thread_local bool is_locking = false;  // another signal's handler may call write() meanwhile
thread_local bool is_stepping = false;

class Lock {
 public:
  Lock() {
    is_locking = true;
    state.mutex.lock();
  }
  ~Lock() {
    state.mutex.unlock();
    is_locking = false;
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
};

bool watches(const Entry& entry, intptr_t start, intptr_t end) {
  return entry.kind != Kind::kLoan && entry.start < end && start < entry.end;
}

// What the holds on a page add up to.
struct Protection {
  bool is_watched = false;
  Kind strongest = Kind::kWatchWrites;

  void add(Kind kind) {
    is_watched |= kind != Kind::kLoan;
    strongest = std::max(strongest, kind);
  }

  [[nodiscard]] int allowed() const {
    return !is_watched || strongest == Kind::kLoan ? PROT_READ + PROT_WRITE
           : strongest == Kind::kWatchAll          ? PROT_NONE
                                                   : PROT_READ;
  }
};

// Brings the pages of an entry that is not listed up to date, as it comes or goes. Pages that
// nothing watches are left alone, so a loan may be of any memory.
void update(const Entry& changed, bool comes) {
  ++state.changes;
  for (intptr_t at = changed.start, next = 0; at < changed.end; at = next) {
    next = changed.end;
    Protection without;
    for (const Entry& entry : state.entries) {
      if (entry.start > at) {
        next = std::min(next, entry.start);
      } else if (entry.end > at) {
        next = std::min(next, entry.end);
        without.add(entry.kind);
      }
    }
    Protection with = without;
    with.add(changed.kind);
    if (with.allowed() != without.allowed()) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it was a pointer.
      mprotect(reinterpret_cast<void*>(at), next - at, (comes ? with : without).allowed());
    }
  }
}

uint64_t add(Entry entry) {
  update(entry, true);
  entry.id = state.changes;
  state.entries.push_back(entry);
  return entry.id;
}

template <class Test>
void remove_if(const Test& test) {
  for (size_t i = state.entries.size(); i-- > 0;) {
    if (const Entry entry = state.entries[i]; test(entry)) {
      state.entries[i] = state.entries.back();
      state.entries.pop_back();
      update(entry, false);
    }
  }
}

// A forked child watches nothing. The first handlers to be registered are the last to lock, and the
// others wait for threads that may need this lock.
[[maybe_unused]] const int watching_forks =
    pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); },
                   [] {
                     remove_if([](const Entry& /*entry*/) { return true; });
                     the_listener = nullptr;
                     state.mutex.unlock();
                   });

// Has the processor raise SIGTRAP after each instruction, if it can.
bool set_stepping([[maybe_unused]] void* context, [[maybe_unused]] bool steps) {
#ifdef __x86_64__
  constexpr uint64_t kTrapFlag = 0x100;
  greg_t& flags = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_EFL];
  const uint64_t others = static_cast<uint64_t>(flags) & ~kTrapFlag;
  flags = static_cast<greg_t>(steps ? others | kTrapFlag : others);
  is_stepping = steps;
#endif
  return is_stepping;
}

// The earlier handler may pass the signal on to the one that it replaced, which may be ours.
void pass_on(const struct sigaction& earlier, int number, siginfo_t* info, void* context) {
  thread_local bool is_passing = false;
  if (is_passing || earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
    (void)signal(number, SIG_DFL);
    (void)raise(number);
    return;
  }
  is_passing = true;
  if ((static_cast<unsigned>(earlier.sa_flags) & unsigned{SA_SIGINFO}) != 0) {
    earlier.sa_sigaction(number, info, context);
  } else {
    earlier.sa_handler(number);
  }
  is_passing = false;
}

// Lets the interrupted instruction use the page, if it is still watched.
void open_page(intptr_t page, void* context) {
  const Lock lock;
  Entry opening{.id = 0, .start = page, .end = page + page_size(), .kind = Kind::kLoan};
  opening.is_opening = has_openings = true;
  bool steps = false;
  for (const Entry& entry : state.entries) {
    if (watches(entry, page, page + 1)) {
      steps |= entry.kind == Kind::kWatchAll;
      if (entry.start < page && page + page_size() < entry.end) {  // or each page would fault
        opening.start = std::min(opening.start, entry.start);
        opening.end = std::max(opening.end, entry.end);
      }
    }
  }
  add(opening);
  if (steps && ++state.steps <= kMostSteps) {
    set_stepping(context, true);
  }
}

// The thread was using pinned memory, so it is not inside malloc() and holds none of our locks.
void on_fault(int number, siginfo_t* info, void* context) {
  thread_local uint64_t changes_seen = 0;
  const int error = errno;
  const auto address = reinterpret_cast<intptr_t>(info->si_addr);
  bool is_watched = false;
  bool writes = true;
  bool may_have_been = false;  // another thread may have ended the watch since the fault
  if (info->si_code == SEGV_ACCERR && !is_locking) {
    const Lock lock;
    for (const Entry& entry : state.entries) {
      is_watched |= watches(entry, address, address + 1);
      writes &= !watches(entry, address, address + 1) || entry.kind == Kind::kWatchWrites;
    }
    may_have_been = std::exchange(changes_seen, state.changes) != state.changes;
  }
  if (const Listener listener = the_listener; is_watched && listener != nullptr) {
    listener(info->si_addr, 1, writes);
    open_page(address / page_size() * page_size(), context);
  } else if (!may_have_been) {
    pass_on(state.earlier_fault, number, info, context);
  }
  errno = error;
}

void on_trap(int number, siginfo_t* info, void* context) {
  if (!is_stepping) {
    pass_on(state.earlier_trap, number, info, context);
    return;
  }
  const int error = errno;
  set_stepping(context, false);
  const Lock lock;
  remove_if([](const Entry& entry) { return entry.is_opening; });
  errno = error;
}

using Handler = void (*)(int, siginfo_t*, void*);

// Not on the alternate stack, which is too small for the listener.
void install(int number, Handler handler, struct sigaction& earlier) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  if (action.sa_sigaction != handler) {
    earlier = std::exchange(action, {});
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO + SA_NODEFER;
    sigaction(number, &action, nullptr);
  }
}

}  // namespace

intptr_t page_size() {
  static const intptr_t kSize = sysconf(_SC_PAGESIZE);
  return kSize;
}

void start(Listener listener) {
  const Lock lock;
  state.entries.reserve(kUsualEntries);
  the_listener = listener;
}

void stop() {
  the_listener = nullptr;
  rearm();
  const Lock lock;
  lowest = INTPTR_MAX;
  highest = 0;
  // SIGTRAP's handler stays, as another thread may be about to take its step.
  struct sigaction action{};
  sigaction(SIGSEGV, nullptr, &action);
  if (action.sa_sigaction == on_fault) {
    sigaction(SIGSEGV, &state.earlier_fault, nullptr);
  }
}

bool is_on() {
  return the_listener != nullptr;
}

void rearm() {
  if (has_openings.load(std::memory_order_relaxed)) {
    const Lock lock;
    has_openings = false;
    state.steps = 0;
    remove_if([](const Entry& entry) { return entry.is_opening; });
  }
}

Hold::Hold(Kind kind, intptr_t start, intptr_t end) {
  if (start >= end || the_listener == nullptr) {
    return;
  }
  const intptr_t page = page_size();
  const Entry entry{0, start / page * page, (end + page - 1) / page * page, kind};
  const Lock lock;
  if (kind != Kind::kLoan) {
    // Each time, as Python's faulthandler may have replaced it.
    install(SIGSEGV, on_fault, state.earlier_fault);
    install(SIGTRAP, on_trap, state.earlier_trap);
    lowest = std::min(lowest.load(), entry.start);
    highest = std::max(highest.load(), entry.end);
  }
  id_ = add(entry);
}

Hold::~Hold() {
  if (id_ != 0) {
    const Lock lock;
    remove_if([&](const Entry& entry) { return entry.id == id_; });
  }
}

Hold lend_to_system(const void* address, size_t bytes, bool writes) {
  const auto start = reinterpret_cast<intptr_t>(address);
  const intptr_t end = start + static_cast<intptr_t>(std::min<size_t>(bytes, INT32_MAX));
  const Listener listener = the_listener;
  if (listener == nullptr || end <= lowest || start >= highest || is_locking) {
    return {};
  }
  const int error = errno;
  const bool is_watched = [&] {
    const Lock lock;
    return std::ranges::any_of(state.entries,
                               [&](const Entry& entry) { return watches(entry, start, end); });
  }();
  if (is_watched && bytes > 0) {
    listener(address, end - start, writes);
  }
  Hold loan(Kind::kLoan, start, end);  // also against a watch that starts during the call
  errno = error;
  return loan;
}

}  // namespace pinion::races::page_watch
