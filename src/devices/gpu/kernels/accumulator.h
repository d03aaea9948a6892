// The running total of a reduction, a scan or a scatter.
#pragma once

#include "devices/gpu/codegen/writer.h"

namespace weft::gpu {

class Accumulator {
 public:
  Accumulator(Writer& w, prim::Reduction kind, DType dtype);

  const std::string& type() const { return type_; }
  // What to put after a total's name to get each of its numbers.
  Names fields() const;
  std::string empty() const;
  std::string of(const std::string& value) const;
  std::string combined(const std::string& a, const std::string& b) const;
  // These write statements. `terms` is an array of `count`, a power of two.
  void add_all(Name total, Name terms, int64_t count) const;
  // Each of `totals` gets one term. They must all have had as many before.
  void add_to_each(Name totals, Name terms, int64_t count) const;
  // Gives each lane of a LineSplit the same total of all. The whole group must come here.
  void combine_lanes(Name total) const;
  std::string output(const std::string& total, int index) const;
  // An array with one of these for each thread.
  std::string shared() const;

 private:
  bool is_moments() const { return kind_ == prim::Reduction::Moments; }

  Writer& w_;
  prim::Reduction kind_;
  DType dtype_;
  std::string type_;
};

}  // namespace weft::gpu
