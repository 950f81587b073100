// The tests' side of the stand-in. control.py writes its commands and reads its counters.
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "communicator.h"
#include "event.h"
#include "graph.h"

namespace stand_in {
namespace {

std::string RestOf(std::istream& words) {
  std::string rest;
  words.ignore(1);
  std::getline(words, rest);
  return rest;
}

// Ends every hang, fault and capture, but leaves the objects that the program holds.
void Recover() {
  const auto streams = Streams().live;
  for (const auto& [handle, stream] : streams) {
    stream->Abort();
    stream->capture.reset();
  }
  for (auto& [id, device] : Devices()) device.fault.reset();
}

void Obey(const std::string& line) {
  std::istringstream words(line);
  std::string verb;
  words >> verb;
  if (verb == "set") {
    std::string name;
    words >> name;
    TheControl().settings[name] = RestOf(words);
  } else if (verb == "inject") {
    Injection fault;
    words >> fault.action >> fault.code >> fault.after >> fault.times >> fault.device;
    fault.target = RestOf(words);
    TheControl().injections.push_back(fault);
  } else if (verb == "clear_faults") {
    TheControl().injections.clear();
    ++TheControl().clearings;
    WakeWaiters();
  } else if (verb == "clear_counters") {
    TheControl().counters.clear();
    TheControl().calls.clear();
  } else if (verb == "recover") {
    Recover();
  } else if (verb == "restart") {
    Restart();
    Communicators().live.clear();
  }
}

void ObeyAll(const char* commands) {
  const std::lock_guard lock(TheLock());
  std::istringstream lines(commands);
  for (std::string line; std::getline(lines, line);) Obey(line);
}

std::string Members(const std::map<std::string, int64_t>& numbers) {
  std::string text;
  for (const auto& [name, number] : numbers) {
    text += (text.empty() ? "\"" : ", \"") + name + "\": " + to_string(number);
  }
  return text;
}

std::string CountersAsJson() {
  const std::lock_guard lock(TheLock());
  std::map<std::string, int64_t> counters = TheControl().counters;
  counters["live_allocations"] = UsageOf(kHost).blocks;
  counters["live_streams"] = Streams().live.size();
  counters["live_events"] = Events().live.size();
  counters["live_graphs"] = Graphs().live.size();
  counters["live_communicators"] = Communicators().live.size();
  for (const auto& [id, device] : Devices()) {
    counters["live_allocations"] += UsageOf(id).blocks;
    counters["live_bytes"] += UsageOf(id).bytes;
    counters["live_streams"] -= device.default_stream != nullptr;
    counters["open_devices"] += device.context != nullptr;
  }
  return "{" + Members(counters) + ", \"calls\": {" + Members(TheControl().calls) + "}}";
}

// A child process takes its commands from the environment, and leaves its counters in a file.
struct Lifetime {
  Lifetime() {
    if (const char* commands = std::getenv("STAND_IN_COMMANDS")) ObeyAll(commands);
  }
  ~Lifetime() {
    const std::string counters = CountersAsJson();
    const std::lock_guard lock(TheLock());
    std::ofstream(Setting("folder") + "/counters", std::ios::app) << counters + "\n";
  }
} lifetime;

}  // namespace
}  // namespace stand_in

extern "C" void StandInObey(const char* commands) { stand_in::ObeyAll(commands); }

extern "C" const char* StandInCounters() {
  thread_local std::string text;
  text = stand_in::CountersAsJson();
  return text.c_str();
}
