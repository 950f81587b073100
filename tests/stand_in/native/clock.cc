#include "clock.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

namespace stand_in {
namespace {

std::string Exchange(const std::string& path, const std::string& request) {
  sockaddr_un address{AF_UNIX, {}};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int peer = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string reply;
  if (connect(peer, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) {
    send(peer, request.data(), request.size(), MSG_NOSIGNAL);
    shutdown(peer, SHUT_WR);
    char part[256];
    for (ssize_t size; (size = TEMP_FAILURE_RETRY(read(peer, part, sizeof part))) > 0;) {
      reply.append(part, size);
    }
  }
  close(peer);
  return reply;
}

// Sends a line of words and then some bytes, and returns what follows "ok " in the reply.
std::string Ask(const std::string& verb, int device, const std::string& rest) {
  const std::string path = Setting("folder") + "/socket";
  const std::string request = verb + " " + to_string(getpid()) + ":" + to_string(device) + rest;
  const Unlocked unlocked;
  const std::string reply = Exchange(path, request);
  if (reply.rfind("ok ", 0) != 0) {
    throw Misuse(ACL_ERROR_RT_INTERNAL_ERROR, "the stand-in's clock failed: " + reply);
  }
  return reply.substr(3);
}

std::string Word(const void* pointer) { return " " + to_string(uintptr_t(pointer)); }

}  // namespace

std::optional<double> ModelledTime(int device, const Kernel& kernel,
                                   const std::vector<uint8_t*>& pointers,
                                   const std::vector<Span>& spans) {
  if (!Number("has_clock")) return {};
  std::string addresses, values;
  for (size_t i = 0; i < pointers.size(); ++i) {
    addresses += Word(pointers[i]);
    if (!kernel.arguments[i].controls_time) continue;
    values.append(reinterpret_cast<const char*>(spans[i].data()), spans[i].size());
  }
  return std::stod(Ask("launch", device, addresses + "\n" + kernel.text + '\0' + values));
}

void DropFromL2(int device, const void* pointer, size_t size) {
  if (Number("has_clock")) Ask("replace", device, Word(pointer) + " " + to_string(size) + "\n");
}

}  // namespace stand_in
