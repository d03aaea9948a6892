#include "emulator/cudnn_graph.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "emulator/arithmetic.h"

namespace weft::emulator {
namespace {

namespace dnn = cuda::dnn;

struct Links {
  int settings;
  std::vector<int> tensors;
  std::vector<int> alpha_and_beta{};
};

const Links& links_of(int kind) {
  static const std::map<int, Links> links{
      {dnn::kPointwiseOp,
       {dnn::kPointwiseSettings, {dnn::kPointwiseX, dnn::kPointwiseB, dnn::kPointwiseT, dnn::kPointwiseY}}},
      {dnn::kReductionOp, {dnn::kReductionSettings, {dnn::kReductionX, dnn::kReductionY}}},
      {dnn::kReshapeOp, {-1, {dnn::kReshapeX, dnn::kReshapeY}}},
      {dnn::kMatmulOp, {dnn::kMatmulSettings, {dnn::kMatmulA, dnn::kMatmulB, dnn::kMatmulC}}},
      {dnn::kForwardOp,
       {dnn::kForwardConv, {dnn::kForwardX, dnn::kForwardW, dnn::kForwardY}, {dnn::kForwardAlpha, dnn::kForwardBeta}}},
      {dnn::kInputGradOp,
       {dnn::kInputGradConv,
        {dnn::kInputGradX, dnn::kInputGradW, dnn::kInputGradY},
        {dnn::kInputGradAlpha, dnn::kInputGradBeta}}},
      {dnn::kWeightGradOp,
       {dnn::kWeightGradConv,
        {dnn::kWeightGradX, dnn::kWeightGradW, dnn::kWeightGradY},
        {dnn::kWeightGradAlpha, dnn::kWeightGradBeta}}}};
  return links.at(kind);
}

// Axes of size 1 are broadcast, and a key head serves each of a run of query heads. So the result has five axes.
Tensor spread(Tensor tensor, const Dims& sizes) {
  auto& [own, strides] = tensor.layout;
  for (size_t d = 0; d < 4; ++d) strides[d] *= own[d] > 1 ? 1 : 0;
  strides.insert(strides.begin() + 2, 0);
  own = {sizes[0], own[1], sizes[1] / own[1], sizes[2], sizes[3]};
  return tensor;
}

class GraphRun {
 public:
  GraphRun(const Descriptor& pack, bool uses_tensor_cores) : uses_tensor_cores_(uses_tensor_cores) {
    const std::vector<Handle> pointers = pack.all<Handle>(dnn::kPackPointers);
    for (const int64_t id : pack.all<int64_t>(dnn::kPackIds)) pointers_.emplace(id, pointers.at(pointers_.size()));
  }

  void run(const GraphOperation& op) {
    std::vector<Tensor> t;
    t.reserve(op.tensors.size());
    for (const GraphTensor& described : op.tensors) t.push_back(bind(described));
    if (op.is_convolution()) return convolution(op, t);
    if (op.kind == dnn::kPointwiseOp) return pointwise(op, t);
    if (op.kind == dnn::kReductionOp) return reduce(op.mode, t[0], t[1]);
    if (op.kind == dnn::kReshapeOp) return write_all(t[1], read_all<float>({t[0].dtype, t[1].layout, t[0].data}));
    const Dims& sizes = t[0].sizes();
    write_all(t[2],
              multiply_all<float>(spread(t[0], sizes), spread(t[1], {sizes[0], sizes[1], sizes[3], t[1].sizes()[3]})));
  }

 private:
  Tensor bind(const GraphTensor& t) {
    if (t.is_number) return {t.dtype, t.layout, pointers_.at(t.id)};
    if (!t.is_virtual) return tensor_at(pointers_.at(t.id), t.dtype, t.layout, t.alignment);
    if (!virtuals_.contains(t.id)) virtuals_[t.id] = allocate(test::extent(t.layout).end * size_of(t.dtype));
    return {t.dtype, t.layout, virtuals_[t.id].get()};
  }

  void convolution(const GraphOperation& op, std::vector<Tensor>& images) const {
    const Unknown unknown = op.kind == dnn::kForwardOp
                                ? Unknown::Output
                                : (op.kind == dnn::kInputGradOp ? Unknown::Input : Unknown::Weight);
    for (size_t i = 0; i < images.size(); ++i) {
      Tensor& image = images[i];
      if (uses_tensor_cores_ && image.dtype == DType::F32 && i != static_cast<size_t>(unknown)) image = as_tf32(image);
      if (image.sizes().size() == 5) continue;
      image.layout.sizes.insert(image.layout.sizes.begin() + 2, 1);
      image.layout.strides.insert(image.layout.strides.begin() + 2, 0);
    }
    const auto spatial = [&](int attribute, int64_t flat) {
      const Dims given = op.settings->all<int64_t>(attribute);
      require(std::ssize(given) == op.settings->one<int64_t>(dnn::kConvRank),
              "a setting of a convolution has another rank");
      return Spatial{given.size() == 3 ? given[0] : flat, given[given.size() - 2], given.back()};
    };
    const prim::ConvGeometry geometry{spatial(dnn::kConvStrides, 1), spatial(dnn::kConvPaddingBefore, 0),
                                      spatial(dnn::kConvDilations, 1), images[0].sizes()[1] / images[1].sizes()[1]};
    (images[0].dtype == DType::F64 ? convolve<double> : convolve<float>)(geometry, images[0], images[1], images[2],
                                                                         unknown);
  }

  static void reduce(int mode, const Tensor& x, const Tensor& y) {
    std::vector<double> totals(element_count(y.sizes()));
    std::iota(totals.begin(), totals.end(), 0);
    const std::vector<double> targets =
        read_all<double>(spread(test::tensor_of(DType::F64, y.sizes(), totals), x.sizes()));
    const std::vector<double> terms = read_all<double>(x);
    std::ranges::fill(totals, mode == dnn::kMax ? -INFINITY : 0);
    for (size_t i = 0; i < terms.size(); ++i) {
      double& total = totals[static_cast<size_t>(targets[i])];
      total = mode == dnn::kMax ? std::max(total, terms[i]) : total + terms[i];
    }
    write_all(y, totals);
  }

  static void pointwise(const GraphOperation& op, const std::vector<Tensor>& tensors) {
    const Dims& sizes = tensors.back().sizes();
    const auto input = [&](size_t i) {
      return i + 1 < tensors.size() ? read_all<float>(spread(tensors[i], sizes)) : std::vector<float>();
    };
    std::vector<float> x = input(0);
    const std::vector<float> b = input(1);
    const std::vector<float> t = input(2);
    const auto each = [&](int mode, const auto& value) {
      for (int64_t i = 0; op.mode == mode && i < std::ssize(x); ++i) x[i] = static_cast<float>(value(i));
    };
    const auto axis = op.settings->one<int64_t>(dnn::kPointwiseAxis);
    const int64_t step = Layout::contiguous(sizes).strides[axis];
    // The real one can give NaN for a bias that is infinite, or becomes so in base 2. This one always does.
    each(dnn::kAdd, [&](int64_t i) { return std::isinf(b[i] * std::numbers::log2e_v<float>) ? NAN : x[i] + b[i]; });
    each(dnn::kSubtract, [&](int64_t i) { return x[i] - b[i]; });
    each(dnn::kMultiply, [&](int64_t i) { return x[i] * b[i]; });
    each(dnn::kDivide, [&](int64_t i) { return x[i] / b[i]; });
    each(dnn::kExp, [&](int64_t i) { return std::exp(x[i]); });
    each(dnn::kLog, [&](int64_t i) { return std::log(x[i]); });
    each(dnn::kAtLeast, [&](int64_t i) { return x[i] >= b[i]; });
    each(dnn::kIndex, [&](int64_t i) { return i / step % sizes[axis]; });
    each(dnn::kSelect, [&](int64_t i) { return t[i] != 0 ? x[i] : b[i]; });
    write_all(tensors.back(), x);
  }

  bool uses_tensor_cores_;
  std::map<int64_t, void*> pointers_;
  std::map<int64_t, Storage> virtuals_;
};

}  // namespace

GraphTensor::GraphTensor(const Descriptor& described)
    : id(described.one<int64_t>(dnn::kTensorId)),
      layout{described.all<int64_t>(dnn::kTensorSizes), described.all<int64_t>(dnn::kTensorStrides)},
      alignment(described.one<int64_t>(dnn::kTensorAlignment)),
      is_virtual(described.one<char>(dnn::kTensorIsVirtual) != 0),
      is_number(described.one<char>(dnn::kTensorIsByValue) != 0) {
  const std::map<int, DType> dtypes{{dnn::kFloat16, DType::F16}, {dnn::kBFloat16, DType::BF16},
                                    {dnn::kFloat32, DType::F32}, {dnn::kFloat64, DType::F64},
                                    {dnn::kInt32, DType::I32},   {dnn::kBoolean, DType::Bool}};
  dtype = dtypes.at(described.one<int>(dnn::kTensorType));
  require(std::ranges::min(layout.strides) > 0, "a tensor has the strides ", layout.strides);
}

GraphOperation::GraphOperation(const Descriptor& described) : kind(described.type) {
  const Links& links = links_of(kind);
  for (const int attribute : links.tensors) {
    if (described.attributes.contains(attribute)) tensors.emplace_back(described.linked(attribute));
  }
  if (links.settings < 0) return;
  settings = &described.linked(links.settings);
  mode = settings->one<int>(kind == dnn::kPointwiseOp ? dnn::kPointwiseMode : dnn::kReductionMode, -1);
  if (!is_convolution()) return;
  require(settings->one<int>(dnn::kConvMode) == dnn::kCrossCorrelation, "only cross-correlation is emulated");
  require(settings->all<int64_t>(dnn::kConvPaddingBefore) == settings->all<int64_t>(dnn::kConvPaddingAfter),
          "only even padding is emulated");
  const auto number = [&](size_t which) {
    const int attribute = links.alpha_and_beta[which];
    return tensors[0].dtype == DType::F64 ? described.one<double>(attribute) : described.one<float>(attribute);
  };
  require(number(0) == 1 && number(1) == 0, "only an alpha of 1 and a beta of 0 are emulated");
}

bool GraphOperation::is_convolution() const { return !links_of(kind).alpha_and_beta.empty(); }

GraphOperations operations_of(const Descriptor& graph) {
  GraphOperations operations;
  for (Handle operation : graph.all<Handle>(dnn::kGraphOps)) operations.emplace_back(at(operation));
  return operations;
}

void run_graph(const GraphOperations& operations, const Descriptor& pack, bool uses_tensor_cores) {
  GraphRun run(pack, uses_tensor_cores);
  for (const GraphOperation& operation : operations) run.run(operation);
}

}  // namespace weft::emulator
