#include "graph.h"

namespace stand_in {
namespace {

bool IsOwnThread(const Graph& graph) { return graph.thread == std::this_thread::get_id(); }

bool Restricts(const Graph& graph) {
  if (graph.mode == ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL) return IsOwnThread(graph);
  return graph.mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
}

std::shared_ptr<Graph> FindGraph(void* handle) {
  auto graph = Graphs().Find(handle);
  Require(graph->device == CurrentDevice().id, "the graph is not of this thread's device",
          ACL_ERROR_RT_MODEL_CONTEXT);
  return graph;
}

}  // namespace

void Graph::Record(Task task) {
  task.name += " in a graph";
  tasks.push_back(std::move(task));
}

void Graph::Refuse(int code, const std::string& problem) {
  is_spoilt = true;
  throw Misuse(code, problem);
}

Handles<Graph>& Graphs() {
  static auto& graphs = *new Handles<Graph>("graph");
  return graphs;
}

void RequireNoCapture() {
  for (auto& [handle, stream] : Streams().live) {
    if (!stream->capture || !Restricts(*stream->capture)) continue;
    stream->capture->Refuse(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
                            "a stream is being captured, in a mode that forbids this call");
  }
}

}  // namespace stand_in

using namespace stand_in;

aclError aclmdlRICaptureBegin(aclrtStream handle, aclmdlRICaptureMode mode) {
  return Call(__func__, [&] {
    Require(handle, "the default stream cannot be captured");
    Require(mode <= ACL_MODEL_RI_CAPTURE_MODE_RELAXED, "there is no such mode");
    const auto stream = FindStream(handle);
    Require(!stream->capture, "the stream is being captured", ACL_ERROR_RT_STREAM_CAPTURED);
    const Graph graph{stream->device, mode, std::this_thread::get_id(), false, {}};
    stream->capture = std::make_shared<Graph>(graph);
  });
}

aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI* model) {
  const int code = Call(__func__, [&] {
    Require(model, "`modelRI` is null");
    const auto stream = FindStream(handle);
    const auto graph = stream->capture;
    Require(graph != nullptr, "the stream is not being captured", ACL_ERROR_RT_STREAM_NOT_CAPTURED);
    Require(graph->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED || IsOwnThread(*graph),
            "another thread began the capture", ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD);
    if (graph->is_spoilt) {
      throw Failure{ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, "a call spoilt the capture"};
    }
    *model = Graphs().Add(graph);
    stream->capture.reset();
  });
  // A capture that fails, even by injection, is over too.
  const std::lock_guard lock(TheLock());
  const auto found = Streams().live.find(handle);
  if (code && found != Streams().live.end()) found->second->capture.reset();
  return code;
}

aclError aclmdlRIExecuteAsync(aclmdlRI model, aclrtStream handle) {
  return Call(__func__, [&] {
    const auto stream = FindStream(handle);
    const auto graph = FindGraph(model);
    if (stream->capture) {
      stream->capture->Refuse(ACL_ERROR_RT_STREAM_CAPTURED, "a replay cannot be captured");
    }
    std::vector<Task> tasks = graph->tasks;
    // While it is queued, this task's reference tells that the graph is in use.
    tasks.push_back(
        {"a replay", ACL_ERROR_RT_MODEL_EXECUTE, [graph](Stream&) { Count("replays"); }});
    stream->Queue(tasks);
  });
}

aclError aclmdlRIDestroy(aclmdlRI model) {
  return Call(__func__, [&] {
    const std::weak_ptr<Graph> graph = FindGraph(model);
    Require(graph.use_count() == 1 || CurrentDevice().fault, "a replay of the graph is unfinished",
            ACL_ERROR_RT_MODEL_RUNNING);
    Graphs().live.erase(model);
  });
}
