// The cost rules: which steps gain from running as a region, and in what tiles. Legality has the last word.
#include <algorithm>
#include <numeric>
#include <set>

#include "core/error.h"
#include "devices/cpu/machine.h"
#include "devices/cpu/regions/legality.h"
#include "devices/cpu/regions/tiles.h"
#include "passes/coverage.h"
#include "passes/verify/footprint.h"

namespace weft::cpu {
namespace {

// These keep planning linear in the graph's size, and its cost apart from the tensors' sizes.
constexpr size_t kWidestSpan = 64;
constexpr size_t kMostLoops = 12;
constexpr int64_t kMostTilesWithHalos = 1 << 16;

// With fewer tiles of images, the whole tensor is small enough to stay in the last cache.
constexpr int64_t kFewestImageTiles = 4;

bool has_one_tap(const KernelCall& call) {
  return extent(call.inputs[1], kHeightAxis) == 1 && extent(call.inputs[1], kWidthAxis) == 1;
}

class Former {
 public:
  Former(const Schedule& schedule, int threads, bool allows_halos)
      : schedule_(schedule),
        steps_(schedule.steps),
        legality_(schedule),
        threads_(threads),
        l2_(cache_sizes().l2),
        allows_halos_(allows_halos),
        is_wanted_(buffers_for_regions(steps_, schedule.buffers, threads)),
        is_taken_(steps_.size()) {}

  std::vector<Region> run() {
    std::vector<Region> regions;
    for (const auto& [name, propose] :
         {std::pair{"loops into kernels", &Former::loops_into_kernels},
          std::pair{"convolutions", &Former::convolutions_around}, std::pair{"reductions", &Former::reductions_from}}) {
      for (size_t step = 0; step < steps_.size(); ++step) {
        std::optional<Region> region = is_taken_[step] ? std::nullopt : (this->*propose)(step);
        if (!region) continue;
        cover(Optimisation::Regions);
        if (region->tiling.has_halos()) cover(Optimisation::Halos);
        cover("region", text(name, region->tiling.has_halos() ? ", with halos" : ""));
        for (const size_t member : region->steps) is_taken_[member] = true;
        regions.push_back(std::move(*region));
      }
    }
    return regions;
  }

 private:
  std::optional<Limits> limits_of(const std::vector<size_t>& members) const {
    const bool is_free = std::ranges::none_of(members, [&](size_t member) { return is_taken_[member]; });
    return is_free && members.back() - members.front() < kWidestSpan ? legality_.limits(members) : std::nullopt;
  }

  bool can_take_halos(const Region& region, const Limits& limits) const {
    const Tiling& tiling = region.tiling;
    return allows_halos_ && limits.allows_halos && tiling.has_halos() &&
           tiling.slices * ceil_div(tiling.height, tiling.tile) <= kMostTilesWithHalos &&
           TileWalker(schedule_, region).can_launch();
  }

  // Whether the step is a loop that goes through all its large operands in step, and writes only for kernels.
  bool feeds_kernels(size_t index) const {
    const Step& step = steps_[index];
    if (step.call || !step.loop) return false;
    const Dims& strides = step.loop->stores[0].place.strides;
    const auto feeds = [&](const Store& store) {
      return is_wanted_[store.place.buffer] && !store.reduction && store.place.strides == strides;
    };
    const auto keeps_step = [&](const Instruction& load) {
      return load.kind != Instruction::Kind::Load || !load.place.is_full() || load.place.strides == strides;
    };
    return std::ranges::all_of(step.loop->stores, feeds) && std::ranges::all_of(step.loop->body, keeps_step);
  }

  // A loop that only convolutions and pools read, such as a batch norm with its activation, need not write to main
  // memory. The region has its readers, and the other such loops that they read.
  std::optional<Region> loops_into_kernels(size_t first) const {
    if (!feeds_kernels(first)) return std::nullopt;
    std::set<size_t> linked{first};
    for (std::vector<size_t> pending{first}; !pending.empty() && linked.size() <= kWidestSpan;) {
      const BufferUse& use = legality_.use_of(pending.back());
      const bool is_kernel = steps_[pending.back()].call.has_value();
      pending.pop_back();
      for (const BufferId buffer : is_kernel ? use.reads : use.writes) {
        if (!is_wanted_[buffer] || !feeds_kernels(legality_.users_of(buffer)[0])) continue;
        for (const size_t user : legality_.users_of(buffer)) {
          if (linked.insert(user).second) pending.push_back(user);
        }
      }
    }
    const std::vector<size_t> members(linked.begin(), linked.end());
    const std::optional<Limits> limits = members[0] == first ? limits_of(members) : std::nullopt;
    if (!limits) return std::nullopt;
    const Region region{members, tile_images(members, *limits), limits->local_buffers};
    if (region.tiling.slices < kFewestImageTiles) return std::nullopt;
    const Region by_rows{
        members, {limits->slices, cuts_of_images(members, *limits), 1, region.tiling.tasks}, limits->local_buffers};
    return region.tiling.threads_per_task == 1 && can_take_halos(by_rows, *limits) ? by_rows : region;
  }

  Tiling tile_images(const std::vector<size_t>& members, const Limits& limits) const {
    // Each tile packs the weights again, or adds up their gradient, so it must be this many times their size.
    constexpr int64_t kLeastTileToWeights = 32;
    int64_t bytes = 0;
    for (const BufferId buffer : limits.local_buffers) bytes += schedule_.buffers[buffer].bytes;
    int64_t least_bytes = 0;
    for (const size_t member : members) {
      const std::optional<KernelCall>& call = steps_[member].call;
      if (!call || geometry_of(*call) == nullptr) continue;
      least_bytes = std::max(least_bytes, kLeastTileToWeights * bytes_of(operand_in(*call, Role::Weight)));
    }
    const auto tiles_of = [&](int64_t tile_bytes) {
      int64_t tiles = std::min(limits.slices, bytes / std::max(least_bytes, tile_bytes));
      while (tiles >= kFewestImageTiles && limits.slices % tiles != 0) --tiles;
      return tiles;
    };
    const int64_t tiles = tiles_of(l2_);
    if (tiles % threads_ != 0 && tiles < 4 * threads_) {
      return {.slices = tiles_of(threads_ * l2_), .threads_per_task = static_cast<int>(threads_)};
    }
    return {.slices = tiles,
            .tasks = threads_ > 1 ? static_cast<int>(std::min(tiles, kMostPartsPerThread * threads_)) : 1};
  }

  // Where the loops mostly wait for main memory and an image outgrows L2, it is cut into runs of rows. The products on
  // one run then prefetch what the loops read for the next.
  int64_t cuts_of_images(const std::vector<size_t>& members, const Limits& limits) const {
    constexpr int64_t kFewestPixels = 192;  // each cut reads the weights again, or adds up their gradient
    constexpr int64_t kRowsForEachHaloRow = 4;
    constexpr int64_t kLeastLoopsToResult = 4;  // in bytes; with less the product is busy prefetching for itself
    if (!limits.allows_halos) return 1;
    int64_t bytes = 0;
    for (const size_t member : members)
      bytes += steps_[member].call ? 0 : static_cast<int64_t>(steps_[member].bytes_moved());
    int64_t cuts = ceil_div(bytes / limits.slices, l2_ / 2);
    for (const size_t member : members) {
      const std::optional<KernelCall>& call = steps_[member].call;
      if (!call) continue;
      const SlidingAxis axis = height_axis(*call);
      // Depthwise kernels have too little arithmetic to hide the prefetching behind, and Winograd's tiles would be cut.
      if (geometry_of(*call)->groups > 1 || (axis.kernel > 1 && axis.stride == 1) ||
          bytes_of(operand_in(*call, Role::Weight)) > l2_ / 8 ||
          bytes < kLeastLoopsToResult * bytes_of(call->outputs[0])) {
        return 1;
      }
      const Operand& y = operand_in(*call, Role::Y);
      const int64_t halo = (axis.kernel - 1) * axis.dilation + 1 - axis.stride;
      cuts = std::min(
          {cuts, extent(y, kHeightAxis), extent(y, kHeightAxis) * extent(y, kWidthAxis) / kFewestPixels,
           extent(operand_in(*call, Role::X), kHeightAxis) / std::max<int64_t>(kRowsForEachHaloRow * halo, 1)});
    }
    return cuts;
  }

  const KernelCall* forward_convolution(size_t index) const {
    const Step& step = steps_[index];
    return step.call && step.loop && is_any_of<prim::Conv>(step.call->primitive) ? &*step.call : nullptr;
  }

  // The two convolutions that the buffer lies between, if it serves nothing else and may pass between them by rows.
  std::optional<std::pair<size_t, size_t>> link_through(BufferId buffer) const {
    const std::vector<size_t>& users = legality_.users_of(buffer);
    if (users.size() != 2 || !std::ranges::all_of(users, [&](size_t user) { return forward_convolution(user); }))
      return {};
    const std::optional<Limits> limits = limits_of(users);
    if (!limits || !limits->allows_halos || limits->local_buffers != std::vector{buffer}) return std::nullopt;
    return std::pair{users[0], users[1]};
  }

  // A depthwise convolution waits for memory, unless it runs with its neighbours, as in MobileNet's blocks.
  std::optional<Region> convolutions_around(size_t middle) const {
    const KernelCall* const depthwise = forward_convolution(middle);
    if (depthwise == nullptr || extent(depthwise->inputs[1], 1) != 1 || geometry_of(*depthwise)->groups == 1) return {};
    const auto is_strided = [&](size_t step) { return geometry_of(*forward_convolution(step))->stride[1] > 1; };
    std::vector<size_t> members{middle};
    // Any other may be Winograd's, whose tiles would be cut.
    const auto before = link_through(depthwise->inputs[0].buffer);
    if (before && (has_one_tap(*forward_convolution(before->first)) || is_strided(before->first))) {
      members.insert(members.begin(), before->first);
    }
    const auto after = link_through(legality_.use_of(middle).writes[0]);
    if (after && has_one_tap(*forward_convolution(after->second)) && !is_strided(after->second)) {
      members.push_back(after->second);
    }
    const std::optional<Limits> limits = members.size() > 1 ? limits_of(members) : std::nullopt;
    return limits && limits->allows_halos ? tile_rows(members, *limits) : std::nullopt;
  }

  std::optional<Region> tile_rows(const std::vector<size_t>& members, const Limits& limits) const {
    constexpr int64_t kFewestPixels = 20;  // with fewer, a product would mostly wait for its weights
    // Each task makes its halos again. This bounds the slowest one's work, over an even share of the convolutions' own.
    constexpr double kMostExtraWork = 1.35;
    double work = 0;
    int64_t bytes = 0;  // that are passed on for each row of the last stage
    for (const size_t member : members) {
      const KernelCall& call = *forward_convolution(member);
      work += steps_[member].flops() / 2;
      if (member == members[0]) continue;
      const Operand& x = call.inputs[0];
      bytes = (bytes + extent(x, 1) * extent(x, kWidthAxis) * size_of(x.dtype)) * geometry_of(call)->stride[1];
    }
    const Operand& result = forward_convolution(members.back())->outputs[0];
    const int useful_threads = parts_for(work, static_cast<int>(threads_));
    Tiling tiling{limits.slices, extent(result, kHeightAxis), std::max<int64_t>(l2_ / 2 / bytes, 1)};
    const int64_t rows = tiling.slices * tiling.height;
    tiling.tasks = static_cast<int>(std::min<int64_t>(useful_threads, rows));
    const Region region{members, tiling, limits.local_buffers};
    if (std::min({tiling.tile, tiling.height, rows / tiling.tasks}) * extent(result, kWidthAxis) < kFewestPixels ||
        !can_take_halos(region, limits)) {
      return std::nullopt;
    }
    const TileWalker walker(schedule_, region);
    for (int task = 0; task < tiling.tasks; ++task) {
      double own = 0;
      walker.for_each_tile(task, [&](const Tile& tile, const Tile* /*next*/) {
        for (size_t i = 0; i < members.size(); ++i) {
          const Operand& weight = forward_convolution(members[i])->inputs[1];
          const int64_t terms = extent(weight, 1) * extent(weight, kHeightAxis) * extent(weight, kWidthAxis);
          own += static_cast<double>(tile.pieces[i].elements.size()) * static_cast<double>(terms);
        }
      });
      if (own * useful_threads > kMostExtraWork * work) return std::nullopt;
    }
    return region;
  }

  // A smaller loop leaves its tensors in the cache anyway.
  bool is_large_loop(size_t index) const {
    const Step& step = steps_[index];
    return !step.call && 2 * element_count(step.loop.value().sizes) * int64_t{sizeof(float)} >= threads_ * l2_;
  }

  // A softmax, a norm or their gradients are several loops over one tensor, each waiting for the last one's reduction.
  // A row needs only its own, so main memory can be passed once. The longest chain that ends in a large loop is taken.
  std::optional<Region> reductions_from(size_t first) const {
    if (!is_large_loop(first)) return std::nullopt;
    std::optional<Region> longest;
    std::vector<size_t> members{first};
    for (size_t next = first + 1; next < steps_.size() && members.size() < kMostLoops; ++next) {
      if (is_taken_[next] && next - first < kWidestSpan) continue;
      const auto is_from_a_member = [&](BufferId buffer) {
        return std::ranges::any_of(
            members, [&](size_t member) { return std::ranges::count(legality_.use_of(member).writes, buffer) > 0; });
      };
      const BufferUse& use = legality_.use_of(next);
      if (steps_[next].call ||
          (std::ranges::none_of(use.reads, is_from_a_member) && std::ranges::none_of(use.writes, is_from_a_member)))
        break;
      members.push_back(next);
      const std::optional<Limits> limits = limits_of(members);
      if (!limits || limits->slices == 1 || (limits->slices % threads_ != 0 && limits->slices < 8 * threads_)) break;
      if (is_large_loop(next)) longest = {members, tile_slices(members, limits->slices), limits->local_buffers};
    }
    return longest;
  }

  Tiling tile_slices(const std::vector<size_t>& members, int64_t slices) const {
    BufferUse all;
    for (const size_t member : members) {
      for (const BufferId buffer : legality_.use_of(member).reads) all.read(buffer);
      for (const BufferId buffer : legality_.use_of(member).writes) all.read(buffer);
    }
    int64_t slice_bytes = 0;
    for (const BufferId buffer : all.reads) slice_bytes += schedule_.buffers[buffer].bytes / slices;
    const int64_t tile = std::clamp<int64_t>(l2_ / 4 / std::max<int64_t>(slice_bytes, 1), 1, slices);
    constexpr int64_t kFewestTilesToSteal = 8;
    const int64_t each =
        std::clamp<int64_t>(slices / tile / threads_ / kFewestTilesToSteal, 1, threads_ > 1 ? kMostPartsPerThread : 1);
    return {slices, 1, tile, static_cast<int>(each * threads_)};
  }

  const Schedule& schedule_;
  const std::vector<Step>& steps_;
  Legality legality_;
  int64_t threads_;
  int64_t l2_;
  bool allows_halos_;
  std::vector<bool> is_wanted_;
  std::vector<bool> is_taken_;
};

}  // namespace

std::vector<bool> buffers_for_regions(const std::vector<Step>& steps, const Buffers& buffers, int threads) {
  // One more entry takes the marks of kNoBuffer.
  std::vector<bool> wanted(buffers.count() + 1);
  for (BufferId id = 0; id < buffers.count(); ++id) {
    wanted[id] = buffers[id].role == BufferRole::Temporary && !buffers[id].constant && is_float(buffers[id].dtype) &&
                 buffers[id].bytes > threads * cache_sizes().l2;
  }
  const auto rule_out = [&](BufferId buffer) { wanted[buffer != kNoBuffer ? buffer : buffers.count()] = false; };
  std::vector<bool> is_written(buffers.count());
  for (const Step& step : steps) {
    for (const BufferId buffer : step.use().writes) {
      if (is_written[buffer]) rule_out(buffer);
      is_written[buffer] = true;
    }
    for (size_t i = 0; step.loop && i < step.loop->body.size(); ++i) rule_out(step.loop->body[i].place.buffer);
    for (size_t i = 0; step.call && i < step.call->inputs.size(); ++i) {
      const Operand& input = step.call->inputs[i];
      if (input.buffer == kNoBuffer || !wanted[input.buffer]) continue;
      const int64_t slices = Footprint(input.access).slices_of(buffers[input.buffer].bytes / size_of(input.dtype));
      if (role_of(*step.call, i) == Role::Weight || std::gcd(slices, extent(input, 0)) < kFewestImageTiles)
        rule_out(input.buffer);
    }
  }
  return wanted;
}

std::vector<Region> form_regions(Schedule& schedule, int threads, const PassControl& control) {
  if (schedule.steps.size() < 2 || !control.allows(Optimisation::Regions)) return {};
  std::vector<Region> regions = Former(schedule, threads, control.allows(Optimisation::Halos)).run();
  std::ranges::sort(regions, {}, [](const Region& region) { return region.steps.back(); });
  std::vector<bool> is_member(schedule.steps.size());
  for (const Region& region : regions) {
    for (const size_t member : region.steps) is_member[member] = true;
  }
  std::vector<Step> ordered;
  auto region = regions.begin();
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    if (!is_member[i]) ordered.push_back(std::move(schedule.steps[i]));
    if (region == regions.end() || region->steps.back() != i) continue;
    for (size_t& member : region++->steps) {
      ordered.push_back(std::move(schedule.steps[member]));
      member = ordered.size() - 1;
    }
  }
  schedule.steps = std::move(ordered);
  return regions;
}

std::string to_text(const Region& region) {
  const Tiling& tiling = region.tiling;
  return text("the region of steps ", region.steps.front(), " to ", region.steps.back(), " (", tiling.slices,
              " slices of height ", tiling.height, ", tiles of ", tiling.tile, ", ", tiling.tasks,
              " tasks, local buffers ", Dims(region.local_buffers.begin(), region.local_buffers.end()), ")");
}

}  // namespace weft::cpu
