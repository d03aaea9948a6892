#include "devices/gpu/codegen/draft.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace weft::gpu {
namespace {

constexpr int64_t kMostGroups = (int64_t{1} << 31) - 1;
// A batch is filled up to one of two sizes, since each size is a kernel to compile.
constexpr int64_t kSmallBatch = 4;
constexpr int64_t kLargeBatch = 32;

}  // namespace

int64_t largest_batch(const Draft& draft, const Target& target) {
  const int64_t most = std::min(kLargeBatch, draft.arguments.most_in_launch(target, draft.wide_indices));
  return draft.groups > kMostGroups / kLargeBatch ? 1 : static_cast<int64_t>(std::bit_floor<uint64_t>(most));
}

Launch launch_of(std::span<const Draft* const> drafts, const Target& target) {
  const Draft& first = *drafts[0];
  Launch launch{.group_size = target.group_size()};
  std::vector<Arguments::Entry> entries;
  for (const Draft* draft : drafts) {
    entries.push_back({&draft->arguments, launch.groups});
    launch.groups += draft->groups;
  }
  if (launch.groups > kMostGroups) {
    fail(ErrorKind::Unsupported, "a kernel needs ", launch.groups, " groups of threads, expected at most ",
         kMostGroups);
  }
  if (entries.size() > 1) {
    const int64_t room = std::ssize(entries) <= kSmallBatch ? kSmallBatch : kLargeBatch;
    entries.resize(std::min(room, largest_batch(first, target)), {&first.arguments, launch.groups});
  }
  const Arguments::Declarations passed = Arguments::pass(entries, target, first.wide_indices, launch);
  launch.source =
      fill("$0$1$2 {\n$3$4$5}\n", {first.definitions, passed.structure,
                                   target.dialect->signature(kKernelName, passed.parameters, target.group_size()),
                                   first.shared, passed.statements, first.body});
  return launch;
}

}  // namespace weft::gpu
