// A fused region is several steps that run tile by tile, so that what passes between them stays in one core's cache.
//
// Every stage is cut along its outermost axis into the same number of slices: images, or the rows of a softmax. A tile
// is a few whole slices, or with halos a few rows of one image. A task is a run of tiles, which one thread takes alone.
#pragma once

#include <string>
#include <vector>

#include "passes/schedule.h"

namespace weft::cpu {

struct Tiling {
  int64_t slices = 1;
  // Positions in each slice. Above 1 the tiles are rows: a stage whose result leaves the region takes an even share of
  // its rows at each position, and any other makes the rows that its readers need, halo included.
  int64_t height = 1;
  int64_t tile = 1;  // the most positions in one
  int tasks = 1;
  int threads_per_task = 1;  // with too few slices for the threads there is one task, and they share each of its stages

  bool has_halos() const { return height > 1; }
};

struct Region {
  std::vector<size_t> steps;  // its stages, in order
  Tiling tiling;
  // Buffers that never exist whole: each task holds the window that its tile needs.
  std::vector<BufferId> local_buffers;
};

// For fuse(): the buffers that a loop might feed to kernels in a region.
std::vector<bool> buffers_for_regions(const std::vector<Step>& steps, const Buffers& buffers, int threads);

// Chooses regions by their cost, and moves each one's steps together. They are given in the order in which they run.
std::vector<Region> form_regions(Schedule& schedule, int threads, const PassControl& control);

std::string to_text(const Region& region);

}  // namespace weft::cpu
