// Runs the nodes. The device stays as far behind the host as it may, since that is what shows a race.
#include "device.h"

#include <dlfcn.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <map>
#include <random>

// Which of the ready nodes go first. The random order changes among the others every few nodes.
enum Order { LINKS_FIRST, LINKS_LAST, SIDE_FIRST, SIDE_LAST, RANDOM };
static const std::vector<std::string> ORDER_NAMES{"links-first", "links-last", "side-first", "side-last", "random"};

// A host that has submitted nothing for this long may be waiting for another rank, which needs this device to move.
static const double IDLE_SECONDS = 0.25;
static const long MOST_PENDING = 20000;

static auto& changed = *new std::condition_variable_any;
static auto& ready = *new std::vector<NodePtr>;
static auto& running = *new NodePtr;
static auto& awaited = *new std::list<std::vector<NodePtr>>;  // an entry for each waiting thread
static auto& released_closures = *new std::vector<long>;
static auto& counts = *new std::map<std::string, long>;
static long pending;
static double last_submit;
static Order order = RANDOM, current_order = LINKS_LAST;
static std::mt19937 dice;

void count(const char* what, long amount) {
  Guard guard(lock);
  counts[what] += amount;
}

bool all_done(const std::vector<NodePtr>& nodes) {
  return std::all_of(nodes.begin(), nodes.end(), [](auto& node) { return !node || node->done; });
}

static void finish(NodePtr first) {
  std::vector<NodePtr> finished{first};
  while (!finished.empty()) {
    NodePtr node = finished.back();
    finished.pop_back();
    node->done = true;
    node->time = now();
    node->work = {};
    pending--;
    for (auto& next : node->next)
      if (--next->blockers == 0) (next->work.runs() ? ready : finished).push_back(next);
    node->next.clear();
  }
  if (std::any_of(awaited.begin(), awaited.end(), all_done)) changed.notify_all();
}

NodePtr submit(Work work, std::vector<NodePtr> after) {
  auto node = std::make_shared<Node>(Node{std::move(work)});
  if (NodePtr* chain = node->work.chain) {
    after.push_back(*chain);
    *chain = node;
  }
  for (auto& before : after) {
    if (!before || before->done) continue;
    before->next.push_back(node);
    node->blockers++;
  }
  pending++;
  if (computes) last_submit = now();
  if (node->blockers) return node;
  if (!node->work.runs() || (!computes && node->work.step && node->work.step())) finish(node);
  else ready.push_back(node);
  return node;
}

// Blocks the host until the nodes are done. The executor needs Python's lock, so this thread gives it up meanwhile.
void await(Guard& guard, std::vector<NodePtr> nodes) {
  static auto python_runs = (int (*)())dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  static auto holds_python = (int (*)())dlsym(RTLD_DEFAULT, "PyGILState_Check");
  static auto release_python = (void* (*)())dlsym(RTLD_DEFAULT, "PyEval_SaveThread");
  static auto take_python = (void (*)(void*))dlsym(RTLD_DEFAULT, "PyEval_RestoreThread");
  count("host_waits");
  if (all_done(nodes) || !python_runs()) return;
  void* thread = holds_python() ? release_python() : nullptr;
  auto entry = awaited.insert(awaited.end(), nodes);
  changed.notify_all();
  changed.wait(guard, [&] { return all_done(nodes); });
  awaited.erase(entry);
  if (!thread) return;
  guard.unlock();
  take_python(thread);
  guard.lock();
}

// Python may forget the closure once no node and no graph holds this.
std::shared_ptr<long> closure_handle(long number) {
  return std::shared_ptr<long>(new long(number), [](long* number) {
    Guard guard(lock);
    released_closures.push_back(*number);
    delete number;
  });
}

static bool must_run() {
  if (ready.empty()) return false;
  bool host_waits = !std::all_of(awaited.begin(), awaited.end(), all_done);
  return host_waits || pending > MOST_PENDING || now() - last_submit > IDLE_SECONDS;
}

static std::vector<NodePtr> ready_in_order() {
  if (order != RANDOM) current_order = order;
  else if (dice() % 8 == 0) current_order = Order(dice() % RANDOM);
  auto nodes = ready;
  std::shuffle(nodes.begin(), nodes.end(), dice);
  std::stable_partition(nodes.begin(), nodes.end(), [](auto& node) {
    switch (current_order) {
      case LINKS_FIRST: return node->work.chain != nullptr;
      case LINKS_LAST: return node->work.chain == nullptr;
      case SIDE_FIRST: return node->work.side;
      default: return !node->work.side;
    }
  });
  return nodes;
}

extern "C" {

// Finishes the closure that it returned last, and runs nodes until another one needs Python.
long sim_next_closure() {
  Guard guard(lock);
  if (running) finish(std::move(running));
  while (true) {
    if (!must_run()) {
      changed.wait_for(guard, std::chrono::milliseconds(50));
      continue;
    }
    int rings = doorbell_rings();
    auto nodes = ready_in_order();
    auto chosen = std::find_if(nodes.begin(), nodes.end(), [](auto& n) { return n->work.closure || n->work.step(); });
    if (chosen == nodes.end()) {  // every ready node waits for another rank
      guard.unlock();
      await_doorbell(rings);
      guard.lock();
      continue;
    }
    ready.erase(std::find(ready.begin(), ready.end(), *chosen));
    if ((*chosen)->work.closure) {
      running = *chosen;
      return *running->work.closure;
    }
    finish(*chosen);
  }
}

// Returns a closure that is not needed any more, or -1.
long sim_released_closure() {
  Guard guard(lock);
  if (released_closures.empty()) return -1;
  long number = released_closures.back();
  released_closures.pop_back();
  return number;
}

bool sim_set_order(const char* name, int seed) {
  Guard guard(lock);
  auto found = std::find(ORDER_NAMES.begin(), ORDER_NAMES.end(), name);
  if (found == ORDER_NAMES.end()) return false;
  order = Order(found - ORDER_NAMES.begin());
  current_order = LINKS_LAST;
  dice.seed(seed);
  return true;
}

long sim_count(const char* what) {
  Guard guard(lock);
  return counts[what];
}

int sim_unknown(const char* name) {
  fprintf(stderr, "simulated GPU: %s is not simulated\n", name);
  return 801;  // cudaErrorNotSupported
}
}
