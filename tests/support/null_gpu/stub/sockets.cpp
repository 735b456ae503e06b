// Counts what this process writes to sockets, from any thread and any library.
// The null NCCL sends nothing, so all of it is control traffic.
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>

namespace {

std::atomic<long> messages;

// An attempt that fails, as on a full buffer, is no message.
ssize_t counted(int file, ssize_t result) {
  struct stat status;
  if (result > 0 && fstat(file, &status) == 0 && S_ISSOCK(status.st_mode)) messages++;
  return result;
}

}  // namespace

extern "C" {

long null_messages() { return messages; }

ssize_t write(int file, const void* data, size_t bytes) {
  return counted(file, syscall(SYS_write, file, data, bytes));
}

ssize_t writev(int file, const iovec* parts, int count) {
  return counted(file, syscall(SYS_writev, file, parts, count));
}

ssize_t sendto(int file, const void* data, size_t bytes, int flags, const sockaddr* address,
               socklen_t length) {
  return counted(file, syscall(SYS_sendto, file, data, bytes, flags, address, length));
}

ssize_t send(int file, const void* data, size_t bytes, int flags) {
  return sendto(file, data, bytes, flags, nullptr, 0);
}

ssize_t sendmsg(int file, const msghdr* message, int flags) {
  return counted(file, syscall(SYS_sendmsg, file, message, flags));
}

}
