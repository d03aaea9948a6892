// A configuration and an engine keep their place in state().engines as their type.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "emulator/descriptor.h"
#include "ops/reference.h"

namespace weft::emulator {
namespace {

namespace dnn = cuda::dnn;
using test::extent, test::set_values, test::tensor_of, test::values_of;

class GraphRun {
 public:
  GraphRun(const Descriptor& graph, const Descriptor& pack) {
    const std::vector<Handle> pointers = pack.all<Handle>(dnn::kPackPointers);
    for (const int64_t id : pack.all<int64_t>(dnn::kPackIds)) pointers_.emplace(id, pointers.at(pointers_.size()));
    for (Handle operation : graph.all<Handle>(dnn::kGraphOps)) run(at(operation));
  }

 private:
  static Layout layout_of(const Descriptor& tensor) {
    Layout layout{tensor.all<int64_t>(dnn::kTensorSizes), tensor.all<int64_t>(dnn::kTensorStrides)};
    require(std::ranges::min(layout.strides) > 0, "a tensor has the strides ", layout.strides);
    return layout;
  }

  Tensor tensor(const Descriptor& operation, int attribute) {
    const std::map<int, DType> dtypes{{dnn::kFloat16, DType::F16}, {dnn::kBFloat16, DType::BF16},
                                      {dnn::kFloat32, DType::F32}, {dnn::kFloat64, DType::F64},
                                      {dnn::kInt32, DType::I32},   {dnn::kBoolean, DType::Bool}};
    const Descriptor& described = operation.linked(attribute);
    const DType dtype = dtypes.at(described.one<int>(dnn::kTensorType));
    const auto id = described.one<int64_t>(dnn::kTensorId);
    const Layout layout = layout_of(described);
    if (described.one<char>(dnn::kTensorIsByValue) != 0) return {dtype, layout, pointers_.at(id)};
    if (described.one<char>(dnn::kTensorIsVirtual) == 0) {
      return tensor_at(pointers_.at(id), dtype, layout, described.one<int64_t>(dnn::kTensorAlignment));
    }
    if (!virtuals_.contains(id)) virtuals_[id] = allocate(extent(layout).end * size_of(dtype));
    return {dtype, layout, virtuals_[id].get()};
  }

  // Axes of size 1 are broadcast, and a key head serves each of a run of query heads.
  static std::vector<double> spread(const Tensor& tensor, const Dims& sizes) {
    Layout layout{{sizes[0], tensor.sizes()[1], sizes[1] / tensor.sizes()[1], sizes[2], sizes[3]}, tensor.strides()};
    for (size_t d = 0; d < 4; ++d) layout.strides[d] *= tensor.sizes()[d] > 1 ? 1 : 0;
    layout.strides.insert(layout.strides.begin() + 2, 0);
    return values_of({tensor.dtype, layout, tensor.data});
  }

  void run(const Descriptor& op) {
    if (op.type == dnn::kPointwiseOp) return pointwise(op);
    if (op.type == dnn::kReductionOp) return reduce(op);
    if (op.type == dnn::kReshapeOp) {
      const Tensor x = tensor(op, dnn::kReshapeX);
      const Tensor y = tensor(op, dnn::kReshapeY);
      return set_values(y, values_of({x.dtype, y.layout, x.data}));
    }
    if (op.type == dnn::kMatmulOp) {
      const Tensor a = tensor(op, dnn::kMatmulA);
      const Tensor c = tensor(op, dnn::kMatmulC);
      const Dims sizes{c.sizes()[0], c.sizes()[1], a.sizes()[3], c.sizes()[3]};
      const Tensor b = tensor_of(DType::F64, sizes, spread(tensor(op, dnn::kMatmulB), sizes));
      return product(prim::MatMul{}, a, b, c);
    }
    const auto convolve = [&]<class P>(P, int settings, int alpha, int beta, int first, int second, int result) {
      const Descriptor& conv = op.linked(settings);
      require(conv.one<int>(dnn::kConvMode) == dnn::kCrossCorrelation, "only cross-correlation is emulated");
      require(conv.all<int64_t>(dnn::kConvPaddingBefore) == conv.all<int64_t>(dnn::kConvPaddingAfter),
              "only even padding is emulated");
      const bool is_float64 = conv.one<int>(dnn::kConvComputeType) == dnn::kFloat64;
      const auto number = [&](int which) { return is_float64 ? op.one<double>(which) : op.one<float>(which); };
      require(number(alpha) == 1 && number(beta) == 0, "only an alpha of 1 and a beta of 0 are emulated");
      std::array images{tensor(op, first), tensor(op, second), tensor(op, result)};
      const auto spatial = [&](int attribute, int64_t flat) {
        const Dims given = conv.all<int64_t>(attribute);
        require(std::ssize(given) == conv.one<int64_t>(dnn::kConvRank), "a setting of a convolution has another rank");
        return Spatial{given.size() == 3 ? given[0] : flat, given[given.size() - 2], given.back()};
      };
      for (Tensor& image : images) {
        require(image.dtype == images[0].dtype, "the tensors of a convolution differ in dtype");
        if (image.sizes().size() == 5) continue;
        image.layout.sizes.insert(image.layout.sizes.begin() + 2, 1);
        image.layout.strides.insert(image.layout.strides.begin() + 2, 0);
      }
      const Tensor& x = images[op.type == dnn::kInputGradOp ? 2 : 0];
      const Tensor& weight = images[op.type == dnn::kWeightGradOp ? 2 : 1];
      product(P{{spatial(dnn::kConvStrides, 1), spatial(dnn::kConvPaddingBefore, 0), spatial(dnn::kConvDilations, 1),
                 x.sizes()[1] / weight.sizes()[1]}},
              images[0], images[1], images[2]);
    };
    using namespace dnn;
    if (op.type == kForwardOp) {
      convolve(prim::Conv{}, kForwardConv, kForwardAlpha, kForwardBeta, kForwardX, kForwardW, kForwardY);
    } else if (op.type == kInputGradOp) {
      convolve(prim::ConvInputGrad{}, kInputGradConv, kInputGradAlpha, kInputGradBeta, kInputGradY, kInputGradW,
               kInputGradX);
    } else {
      convolve(prim::ConvWeightGrad{}, kWeightGradConv, kWeightGradAlpha, kWeightGradBeta, kWeightGradX, kWeightGradY,
               kWeightGradW);
    }
  }

  static void product(const Primitive& primitive, const Tensor& a, const Tensor& b, const Tensor& result) {
    const auto widened = [](const Tensor& tensor) { return tensor_of(DType::F64, tensor.sizes(), values_of(tensor)); };
    const Tensor sums = Tensor::empty(DType::F64, Layout::contiguous(result.sizes()));
    run_reference(primitive, std::vector{widened(a), widened(b)}, std::vector{sums}, 0);
    set_values(result, values_of(sums));
  }

  void reduce(const Descriptor& op) {
    const Tensor x = tensor(op, dnn::kReductionX);
    const Tensor y = tensor(op, dnn::kReductionY);
    const bool is_max = op.linked(dnn::kReductionSettings).one<int>(dnn::kReductionMode) == dnn::kMax;
    std::vector<double> totals(element_count(y.sizes()));
    std::iota(totals.begin(), totals.end(), 0);
    const std::vector<double> targets = spread(tensor_of(DType::F64, y.sizes(), totals), x.sizes());
    const std::vector<double> terms = values_of(x);
    std::ranges::fill(totals, is_max ? -INFINITY : 0);
    for (size_t i = 0; i < terms.size(); ++i) {
      double& total = totals[static_cast<size_t>(targets[i])];
      total = is_max ? std::max(total, terms[i]) : total + terms[i];
    }
    set_values(y, totals);
  }

  void pointwise(const Descriptor& op) {
    const Descriptor& settings = op.linked(dnn::kPointwiseSettings);
    const Tensor y = tensor(op, dnn::kPointwiseY);
    const auto input = [&](int attribute) {
      return spread(tensor(op, op.attributes.contains(attribute) ? attribute : dnn::kPointwiseX), y.sizes());
    };
    std::vector<double> x = input(dnn::kPointwiseX);
    const std::vector<double> b = input(dnn::kPointwiseB);
    const std::vector<double> t = input(dnn::kPointwiseT);
    const auto axis = settings.one<int64_t>(dnn::kPointwiseAxis);
    const int64_t step = Layout::contiguous(y.sizes()).strides[axis];
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t index = i / step % y.sizes()[axis];
      const std::map<int, double> results{{dnn::kAdd, x[i] + b[i]},
                                          {dnn::kSubtract, x[i] - b[i]},
                                          {dnn::kMultiply, x[i] * b[i]},
                                          {dnn::kDivide, x[i] / b[i]},
                                          {dnn::kExp, std::exp(x[i])},
                                          {dnn::kLog, std::log(x[i])},
                                          {dnn::kAtLeast, x[i] >= b[i] ? 1 : 0},
                                          {dnn::kIndex, index},
                                          {dnn::kSelect, t[i] != 0 ? x[i] : b[i]}};
      x[i] = results.at(settings.one<int>(dnn::kPointwiseMode));
    }
    set_values(y, x);
  }

  std::map<int64_t, void*> pointers_;
  std::map<int64_t, Storage> virtuals_;
};

Status get_attribute(Handle handle, int attribute, int /*type*/, int64_t room, int64_t* count, void* values) {
  const Descriptor& asked = at(handle);
  *count = 1;
  if (attribute == dnn::kPlanWorkspace) *static_cast<int64_t*>(values) = kWorkspaceBytes;
  if (attribute == dnn::kConfigurationEngine) at(*static_cast<Handle*>(values)) = asked;
  if (attribute == dnn::kEngineNotes) {
    *count = std::ssize(state().engines.at(asked.type));
    std::ranges::copy(state().engines.at(asked.type), static_cast<int*>(values));
  }
  if (attribute == dnn::kHeuristicResults) {
    *count = std::ssize(state().engines);
    for (int i = 0; i < std::min(room, *count); ++i) at(static_cast<Handle*>(values)[i]) = {i, asked.attributes, true};
  }
  return 0;
}

}  // namespace

const dnn::Api& cudnn() {
  static thread_local Handle current_stream = nullptr;
  static const dnn::Api api{
      .cudnnGetVersion = [] { return size_t{91900}; },
      .cudnnGetErrorString = [](Status) { return "MOCK_STATUS"; },
      .cudnnGetLastErrorString = [](char*, size_t) {},
      .cudnnCreate = [](Handle*) { return 0; },
      .cudnnSetStream =
          [](Handle, Handle stream) {
            current_stream = stream;
            return 0;
          },
      .cudnnBackendCreateDescriptor = [](int type, Handle* made) { return make_descriptor(made, type); },
      .cudnnBackendDestroyDescriptor = destroy_descriptor,
      .cudnnBackendSetAttribute =
          [](Handle handle, int attribute, int type, int64_t count, const void* values) {
            require(!at(handle).is_final, "attribute ", attribute, " was set on a final descriptor");
            const std::array wide{dnn::kOfHandle, dnn::kOfInt64, dnn::kOfDouble, dnn::kOfPointer, dnn::kOfDescriptor};
            const int64_t bytes = std::ranges::count(wide, type) > 0 ? 8 : 4;
            return set_bytes(handle, attribute, values, count * (type == dnn::kOfBool ? 1 : bytes));
          },
      .cudnnBackendGetAttribute = get_attribute,
      .cudnnBackendFinalize =
          [](Handle handle) {
            at(handle).is_final = true;
            return 0;
          },
      .cudnnBackendExecute =
          [](Handle, Handle plan, Handle pack) {
            if (state().execution_status != 0) return state().execution_status;
            require(at(pack).is_final && is_allocated(at(pack).one<Handle>(dnn::kPackWorkspace), kWorkspaceBytes),
                    "the pack is not final, or its workspace is too small");
            return queue(current_stream, [plan, pointers = at(pack)] {
              const Descriptor& configuration = at(plan).linked(dnn::kPlanConfiguration);
              const GraphRun run(configuration.linked(dnn::kHeuristicGraph), pointers);
              ++state().library_calls;
              state().last_engine = configuration.type;
            });
          }};
  return api;
}

}  // namespace weft::emulator
