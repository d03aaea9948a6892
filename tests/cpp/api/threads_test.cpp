// The library's own threads, when the process forks or can start no more.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

namespace weft::test {
namespace {

TEST(Threads, AForkedChildGetsTheSameResultsWithoutThem) {
  set_thread_count(3);
  const Tensor x = randn({512, 1024});
  const double expected = sum(exp(x)).item();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // turns a hang into a failure
    const bool agrees = sum(exp(x)).item() == expected;
    set_thread_count(1);
    _exit(agrees ? 0 : 1);
  }
  int status = -1;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(sum(exp(x)).item(), expected);
  set_thread_count(1);
}

#ifdef __GLIBC__  // which lets a test set the default stack size
TEST(Threads, ThoseThatCannotStartAreAnErrorThatChangesNothing) {
  pthread_attr_t usual;
  pthread_attr_t impossible;
  ASSERT_EQ(pthread_getattr_default_np(&usual), 0);
  pthread_attr_init(&impossible);
  pthread_attr_setstacksize(&impossible, size_t{1} << 60);
  ASSERT_EQ(pthread_setattr_default_np(&impossible), 0);
  EXPECT_RAISES(set_thread_count(4), "cannot start 4 threads");
  pthread_setattr_default_np(&usual);
  pthread_attr_destroy(&impossible);
  pthread_attr_destroy(&usual);
  EXPECT_EQ(thread_count(), 1);
}
#endif

}  // namespace
}  // namespace weft::test
