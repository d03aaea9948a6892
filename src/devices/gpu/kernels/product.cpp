#include "devices/gpu/kernels/product.h"

#include <algorithm>

#include "devices/gpu/kernels/live_count.h"
#include "devices/gpu/kernels/loop_body.h"
#include "devices/gpu/kernels/thin_product.h"
#include "devices/gpu/kernels/tile.h"

namespace weft::gpu {
namespace {

constexpr int64_t kShortestTiledDepth = 256;
constexpr int64_t kShortestDirectDepth = 64;
// Longer sums are split even on a busy device, to limit their rounding error.
constexpr int64_t kLongestDepth = 4096;
constexpr int64_t kMostParts = 1024;
constexpr int64_t kMostPartialSums = 1 << 24;

using Finisher = std::function<void(Writer&, const ResultPlace&, const std::string& sum)>;

Instruction& result_of(Loop& epilogue) {
  return *std::ranges::find(epilogue.body, Instruction::Kind::Result, &Instruction::kind);
}

// 0 for the batch, 1 for the rows and 2 for the columns.
size_t role_of(int64_t result_stride, const ResultShape& shape) {
  if (result_stride >= shape.batch_stride()) return 0;
  return result_stride >= shape.row_stride() ? 1 : 2;
}

class ProductWriter {
 public:
  ProductWriter(StepCode& step, const Product& product)
      : step_(step), product_(product), side_(step.target.side()), tile_(choose_tile()) {
    const Target& target = step.target;
    const int64_t count = product.batch * product.rows * product.columns;
    const int64_t to_fill_device =
        product.direct
            ? std::min(target.busy_groups() * target.group_size() / count, product.depth / kShortestDirectDepth)
            : std::min(target.busy_groups() / tile_count(tile_), product.depth / kShortestTiledDepth);
    parts_ = std::max(to_fill_device, product.depth / kLongestDepth);
    if (product.thin) {
      const ThinProduct& thin = thin_.emplace(target, product, *product.thin);
      parts_ = std::max(thin.parts(), product.depth / (thin.lanes() * kLongestDepth));
    }
    parts_ = std::max<int64_t>(1, std::min({parts_, kMostParts, kMostPartialSums / count}));
  }

  void add(Loop epilogue) {
    if (parts_ == 1 && find_reduction(epilogue) == nullptr) return add_fused(std::move(epilogue));
    if (parts_ == 1 && add_through_store(epilogue)) return;
    const ResultShape& shape = product_.shape;
    const int64_t extent = shape.batch * shape.batch_stride();
    const Operand sums = step_.scratch(product_.dtype, {parts_, extent});
    add_sums(false, [&](Writer& w, const ResultPlace& place, const std::string& sum) {
      const Array to = w.array(sums);
      w.add(to.store(w.offset({"part", place.batch, place.row, place.column},
                              {extent, shape.batch_stride(), shape.row_stride(), 1}),
                     sum));
    });
    add_last_loop(step_, std::move(epilogue), sums);
  }

 private:
  int64_t tile_count(const Tile& tile) const {
    return product_.batch * ceil_div(product_.rows, tile.rows * side_) *
           ceil_div(product_.columns, tile.columns * side_);
  }

  Tile choose_tile() const {
    const Target& target = step_.target;
    const Tile large{product_.dtype, 8, 8};
    if (!target.is_cpu && product_.dtype == DType::F32 && std::min(product_.rows, product_.columns) >= 8 * side_ &&
        tile_count(large) >= target.compute_units && 4 * large.local_elements(side_) <= target.local_bytes) {
      return large;
    }
    return {product_.dtype, product_.rows > side_ ? 4 : 1, product_.columns > side_ ? 4 : 1};
  }

  void add_fused(Loop epilogue) {
    const ResultShape& shape = product_.shape;
    const Place position = result_of(epilogue).place;
    const bool rows_are_adjacent =
        !epilogue.sizes.empty() &&
        role_of(position.strides[axes_by_stride(epilogue.stores[0].place.strides).back()], shape) == 1;
    std::vector<Dims> groups(3);
    for (const int64_t d : axes_by_stride(position.strides)) groups[role_of(position.strides[d], shape)].push_back(d);
    result_of(epilogue).place.strides = Dims(epilogue.sizes.size());
    const std::vector<Dims> sizes = regroup(epilogue, groups);
    add_sums(rows_are_adjacent, [&](Writer& w, const ResultPlace& place, const std::string& sum) {
      const Names indices{place.batch, place.row, place.column};
      Names at;
      for (size_t role = 0; role < 3; ++role) {
        for (std::string& coordinate : w.split(indices[role], sizes[role])) at.push_back(std::move(coordinate));
      }
      LoopBody body(w, epilogue, at, [&](const std::string&) { return sum; });
      for (const Store& store : epilogue.stores) {
        const Array to = body.array(store.place, epilogue.body[store.value].dtype);
        const std::string& offset = body.offset(store.place);
        w.add(to.store(offset, body.value(store.value)));
      }
    });
  }

  // If the epilogue stores the result as it is, the product does just that, and a loop reads it back for the rest.
  bool add_through_store(Loop& epilogue) {
    const auto store = std::ranges::find_if(epilogue.stores, [&](const Store& candidate) {
      const auto reads_it = [&](const Instruction& load) { return load.place.buffer == candidate.place.buffer; };
      return !candidate.reduction && epilogue.body[candidate.value].kind == Instruction::Kind::Result &&
             std::ranges::none_of(epilogue.body, reads_it);
    });
    if (store == epilogue.stores.end()) return false;
    Instruction& result = result_of(epilogue);
    add_fused({epilogue.sizes, {result}, {{0, store->place}}});
    result = {.dtype = result.dtype, .place = store->place};
    epilogue.stores.erase(store);
    add_last_loop(step_, std::move(epilogue));
    return true;
  }

  void add_sums(bool rows_are_adjacent, const Finisher& finisher) {
    Writer w(step_);
    w.name("depth", product_.depth);
    w.name("rows", product_.rows);
    w.name("columns", product_.columns);
    declare_live_count(w, "live_rows", product_.row_count, product_.rows);
    w.reach(product_.depth, 2);
    const auto finish = [&](const std::string& row, const std::string& column, const std::string& sum) {
      const ResultPlace place = product_.place(w, "batch", row, column);
      w.add("if ($0) {", {place.is_wanted});
      const bool has_dead_rows = product_.row_count != nullptr;
      finisher(w, place, has_dead_rows ? w.let(w.type(product_.dtype), "$0 < live_rows ? $1 : 0", {row, sum}) : sum);
      w.add("}");
    };
    if (thin_) {
      thin_->write(w, parts_, finish);
      return w.finish("thin product");
    }
    if (product_.direct) {
      write_direct(w, *product_.direct);
      finish("row", "column", "sum");
      return w.finish("direct product");
    }
    write_tiled(w, rows_are_adjacent);
    tile_.for_each(w, "first_row", "first_column", [&](const std::string& row, const std::string& column) {
      w.add("if ($0 < rows && $1 < columns) {", {row, column});
      finish(row, column, w.let(w.type(product_.dtype), "sums[i][j]"));
      w.add("}");
    });
    w.finish("tiled product");
  }

  void write_direct(Writer& w, Product::Neighbours neighbours) const {
    const std::pair part{"part", parts_};
    const std::pair batch{"batch", product_.batch};
    const std::pair row{"row", product_.rows};
    const std::pair column{"column", product_.columns};
    const std::string thread = w.threads(parts_ * product_.batch * product_.rows * product_.columns);
    if (neighbours == Product::Neighbours::Rows) w.declare_split(thread, {part, column, batch, row});
    if (neighbours == Product::Neighbours::Columns) w.declare_split(thread, {part, row, batch, column});
    if (neighbours == Product::Neighbours::Depth) w.declare_split(thread, {batch, row, column, part});
    w.add("$0 sum = 0;\nfor (I k = row < live_rows ? part : depth; k < depth; k += $1) {",
          {w.type(product_.dtype), w.size(parts_)});
    w.add("sum = $0;\n}", {w.apply("fma", product_.dtype,
                                   {product_.left.element(w, "batch", "row", "k"),
                                    product_.right.element(w, "batch", "column", "k"), "sum"})});
  }

  void write_tiled(Writer& w, bool rows_are_adjacent) const {
    const int64_t height = tile_.rows * side_;
    const int64_t width = tile_.columns * side_;
    w.declare_split(w.groups(parts_ * tile_count(tile_)), {{"part", parts_},
                                                           {"batch", product_.batch},
                                                           {"tile_row", ceil_div(product_.rows, height)},
                                                           {"tile_column", ceil_div(product_.columns, width)}});
    w.add(R"(const I first_row = tile_row * $0, first_column = tile_column * $1;
const I first_depth = part * $2, end_depth = first_row < live_rows ? lesser(first_depth + $2, depth) : 0;)",
          {height, width, w.size(round_up(ceil_div(product_.depth, parts_), side_))});
    Tile::declare_threads(w, rows_are_adjacent);
    tile_.declare_zeros(w, "sums");
    const auto in_tiles = [&](const Product::Factor& factor, const char* first_line, const char* lines) {
      return TileFactor{first_line, lines, factor.lies_along_depth, [&](const std::string& line, const std::string& k) {
                          return factor.element(w, "batch", line, k);
                        }};
    };
    tile_.multiply(w, "sums", in_tiles(product_.left, "first_row", "live_rows"),
                   in_tiles(product_.right, "first_column", "columns"), "first_depth", "end_depth");
  }

  StepCode& step_;
  const Product& product_;
  int64_t side_;
  Tile tile_;
  std::optional<ThinProduct> thin_;
  int64_t parts_ = 1;  // of the depth
};

}  // namespace

void add_product(StepCode& step, const Product& product, Loop epilogue) {
  ProductWriter(step, product).add(std::move(epilogue));
}

Loop storing_loop(const Operand& output, const ResultShape& shape, const std::array<Dims, 3>& axes) {
  const Dims sizes = output.access.sizes();
  Layout position{sizes, Dims(sizes.size())};
  Dims strides{shape.batch_stride(), shape.row_stride(), 1};
  for (size_t role = 0; role < 3; ++role) {
    for (auto d = axes[role].rbegin(); d != axes[role].rend(); ++d) {
      position.strides[*d] = strides[role];
      strides[role] *= sizes[*d];
    }
  }
  Loop loop = copy_step({kNoBuffer, output.dtype, Access::of(position)}, output, {}).loop.value();
  loop.body[0].kind = Instruction::Kind::Result;
  return loop;
}

}  // namespace weft::gpu
