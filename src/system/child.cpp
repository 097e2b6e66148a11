#include "system/child.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <vector>

namespace stepscope::system {
namespace {

constexpr std::array kForwarded = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGUSR1,
                                   SIGUSR2, SIGALRM, SIGXCPU, SIGWINCH};

// What a shell exits with.
constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;
constexpr int kSignalBase = 128;

struct Signals {
  sigset_t mask{};
  struct sigaction on_child{};
};

/// Becomes the command, or reports why not through a pipe that a successful exec closes.
[[noreturn]] void become(char* const* argv, const Signals& original, int report_fd) {
  // A SIGKILL cannot be forwarded, so the kernel is asked to pass it on.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::sigaction(SIGCHLD, &original.on_child, nullptr);
  ::sigprocmask(SIG_SETMASK, &original.mask, nullptr);
  ::execvp(argv[0], argv);
  const int error = errno;
  [[maybe_unused]] const ssize_t written = ::write(report_fd, &error, sizeof error);
  ::_exit(error == ENOENT ? kNotFound : kCannotExecute);
}

int wait_and_forward(pid_t child, const sigset_t& awaited) {
  for (;;) {
    siginfo_t info{};
    const int signal = ::sigwaitinfo(&awaited, &info);
    if (signal == SIGCHLD) {
      // As a container's first process, this one also inherits orphans.
      int status = 0;
      for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
        if (ended == child) return status;
      }
    } else if (signal > 0 && info.si_pid != child) {
      // The terminal signals the whole group, so the command has those already. The exception is
      // a hang-up, which goes to a session's leader alone.
      const bool leads = signal == SIGHUP && ::getsid(0) == ::getpid();
      if (info.si_code != SI_KERNEL || leads) ::kill(child, signal);
    }
  }
}

}  // namespace

ChildEnding run_child(std::span<const std::string> command) {
  std::vector<std::string> words(command.begin(), command.end());
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  sigset_t awaited;
  ::sigemptyset(&awaited);
  ::sigaddset(&awaited, SIGCHLD);
  for (const int signal : kForwarded) ::sigaddset(&awaited, signal);
  Signals original;
  const struct sigaction by_default{};  // An ignored SIGCHLD would hide the command's status.
  ::sigaction(SIGCHLD, &by_default, &original.on_child);
  ::sigprocmask(SIG_BLOCK, &awaited, &original.mask);

  std::array<int, 2> report{};
  const pid_t child = ::pipe2(report.data(), O_CLOEXEC) == 0 ? ::fork() : -1;
  if (child < 0) return {kCannotExecute, 0, errno};
  if (child == 0) become(argv.data(), original, report[1]);

  ChildEnding ending;
  ::close(report[1]);
  [[maybe_unused]] const ssize_t count = ::read(report[0], &ending.spawn_error, sizeof(int));
  ::close(report[0]);
  const int status = wait_and_forward(child, awaited);
  ending.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  ending.exit_code = WIFSIGNALED(status) ? kSignalBase + ending.signal : WEXITSTATUS(status);
  return ending;
}

void end_like(const ChildEnding& ending) {
  if (ending.signal != 0) {
    const rlimit no_core{};  // Ours would overwrite the command's.
    ::setrlimit(RLIMIT_CORE, &no_core);
    std::signal(ending.signal, SIG_DFL);
    sigset_t only;
    ::sigemptyset(&only);
    ::sigaddset(&only, ending.signal);
    ::sigprocmask(SIG_UNBLOCK, &only, nullptr);
    std::raise(ending.signal);
  }
  ::_exit(ending.exit_code);
}

std::string signal_name(int signal) {
  constexpr std::array<std::pair<int, const char*>, 14> kNames = {{{SIGHUP, "SIGHUP"},
                                                                   {SIGINT, "SIGINT"},
                                                                   {SIGQUIT, "SIGQUIT"},
                                                                   {SIGILL, "SIGILL"},
                                                                   {SIGABRT, "SIGABRT"},
                                                                   {SIGBUS, "SIGBUS"},
                                                                   {SIGFPE, "SIGFPE"},
                                                                   {SIGKILL, "SIGKILL"},
                                                                   {SIGUSR1, "SIGUSR1"},
                                                                   {SIGSEGV, "SIGSEGV"},
                                                                   {SIGUSR2, "SIGUSR2"},
                                                                   {SIGPIPE, "SIGPIPE"},
                                                                   {SIGTERM, "SIGTERM"},
                                                                   {SIGXCPU, "SIGXCPU"}}};
  for (const auto& [number, name] : kNames) {
    if (number == signal) return name;
  }
  return "signal " + std::to_string(signal);
}

}  // namespace stepscope::system
