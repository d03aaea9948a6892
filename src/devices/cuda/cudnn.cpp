#include "devices/cuda/cudnn.h"

#include <algorithm>
#include <array>
#include <deque>

namespace weft::cuda::dnn {
namespace {

constexpr int64_t kMostNotes = 32;
// Each that is tried may compile a kernel.
constexpr int kMostPlansTried = 8;

class Descriptor {
 public:
  // Its errors are of this kind.
  Descriptor(const Cudnn& cudnn, int type, ErrorKind kind = ErrorKind::Unsupported)
      : cudnn_(cudnn), type_(type), kind_(kind) {
    expect(cudnn.api.cudnnBackendCreateDescriptor(type, &handle_), "cudnnBackendCreateDescriptor", type);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { cudnn_.api.cudnnBackendDestroyDescriptor(handle_); }

  Handle handle() const { return handle_; }

  template <class T>
  Descriptor& set(int attribute, int type, T value) {
    return set_array(attribute, type, 1, &value);
  }
  template <class T>
  Descriptor& set_all(int attribute, int type, const std::vector<T>& values) {
    return set_array(attribute, type, std::ssize(values), values.data());
  }
  Descriptor& link(int attribute, Handle other) { return set(attribute, kOfDescriptor, other); }

  Handle finalize() {
    expect(cudnn_.api.cudnnBackendFinalize(handle_), "cudnnBackendFinalize", type_);
    return handle_;
  }

  // Gives how many there are.
  int64_t get(int attribute, int type, int64_t capacity, void* values) const {
    int64_t count = 0;
    expect(cudnn_.api.cudnnBackendGetAttribute(handle_, attribute, type, capacity, &count, values),
           "cudnnBackendGetAttribute", attribute);
    return count;
  }

 private:
  Descriptor& set_array(int attribute, int type, int64_t count, const void* values) {
    expect(cudnn_.api.cudnnBackendSetAttribute(handle_, attribute, type, count, values), "cudnnBackendSetAttribute",
           attribute);
    return *this;
  }

  void expect(Status status, const char* call, int subject) const {
    if (status != 0) cudnn_.expect(status, text(call, "(", subject, ")"), kind_);
  }

  const Cudnn& cudnn_;
  int type_;
  ErrorKind kind_;
  Handle handle_ = nullptr;
};

struct ConvAttributes {
  int kind, alpha, beta, settings;
  std::array<int, 3> tensors;
};
constexpr std::array<ConvAttributes, 3> kConvAttributes{
    {{kForwardOp, kForwardAlpha, kForwardBeta, kForwardConv, {kForwardX, kForwardW, kForwardY}},
     {kInputGradOp, kInputGradAlpha, kInputGradBeta, kInputGradConv, {kInputGradX, kInputGradW, kInputGradY}},
     {kWeightGradOp, kWeightGradAlpha, kWeightGradBeta, kWeightGradConv, {kWeightGradX, kWeightGradW, kWeightGradY}}}};

// A graph's engines, in the order that cuDNN suggests. None is timed, so every process makes the same choice.
class Engines {
 public:
  struct Plan {
    Handle handle = nullptr;
    int64_t workspace_bytes = 0;
  };

  Engines(const Cudnn& cudnn, Handle graph, bool may_use_tensor_cores)
      : cudnn_(cudnn), graph_(graph), may_use_tensor_cores_(may_use_tensor_cores) {}
  Engines(const Engines&) = delete;
  Engines& operator=(const Engines&) = delete;
  ~Engines() {
    while (!descriptors_.empty()) descriptors_.pop_back();
  }

  // For the next that will do, or with no handle if none is left. Earlier plans live on, since graphs may hold them.
  Plan next(int64_t most_workspace_bytes) {
    while (!untried_.empty() || !modes_.empty()) {
      try {
        if (untried_.empty()) {
          ask_for_more();
          continue;
        }
        const Descriptor& configuration = *untried_.front();
        untried_.pop_front();
        expect_acceptable(configuration);
        if (++plans_tried_ == kMostPlansTried) untried_.clear();
        return make_plan(configuration, most_workspace_bytes);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::Unsupported) throw;
        refusal_ = error.what();
      }
    }
    return {};
  }

  const std::string& last_refusal() const { return refusal_; }

 private:
  Descriptor& add(int type) { return descriptors_.emplace_back(cudnn_, type); }

  void ask_for_more() {
    const int mode = modes_.front();
    modes_.pop_front();
    plans_tried_ = 0;
    Descriptor& heuristic = add(kHeuristic).link(kHeuristicGraph, graph_).set(kHeuristicMode, kOfHeuristicMode, mode);
    heuristic.finalize();
    std::deque<const Descriptor*> configurations;
    std::vector<Handle> handles(heuristic.get(kHeuristicResults, kOfDescriptor, 0, nullptr));
    if (handles.empty()) return;
    for (Handle& handle : handles) handle = configurations.emplace_back(&add(kConfiguration))->handle();
    const int64_t count = heuristic.get(kHeuristicResults, kOfDescriptor, std::ssize(handles), handles.data());
    configurations.resize(std::min<size_t>(count, handles.size()));
    untried_ = std::move(configurations);
  }

  void expect_acceptable(const Descriptor& configuration) {
    const Descriptor& engine = add(kEngine);
    Handle handle = engine.handle();
    configuration.get(kConfigurationEngine, kOfDescriptor, 1, &handle);
    std::vector<int> notes(kMostNotes);
    notes.resize(std::min(kMostNotes, engine.get(kEngineNotes, kOfNumericalNote, kMostNotes, notes.data())));
    if (!is_acceptable(notes, may_use_tensor_cores_)) {
      fail(ErrorKind::Unsupported, "no engine is repeatable and exact enough; the last has the numerical notes ",
           Dims(notes.begin(), notes.end()));
    }
  }

  Plan make_plan(const Descriptor& configuration, int64_t most_workspace_bytes) {
    Descriptor& made = add(kPlan).link(kPlanConfiguration, configuration.handle());
    Plan plan{made.set(kPlanHandle, kOfHandle, cudnn_.handle).finalize()};
    made.get(kPlanWorkspace, kOfInt64, 1, &plan.workspace_bytes);
    if (plan.workspace_bytes > most_workspace_bytes) {
      fail(ErrorKind::Unsupported, "its engine needs ", plan.workspace_bytes, " bytes of workspace, expected at most ",
           most_workspace_bytes);
    }
    return plan;
  }

  const Cudnn& cudnn_;
  Handle graph_;
  bool may_use_tensor_cores_;
  std::deque<int> modes_{kFastEngines, kFallbackEngines};
  std::deque<const Descriptor*> untried_;
  int plans_tried_ = 0;  // in this mode
  std::deque<Descriptor> descriptors_;
  std::string refusal_ = "it has no engine";
};

// Then nothing has been queued.
bool is_refusal(Status status) { return status >= kFirstBadParameter && status < kFirstInternalError; }

// Its operands are those of the operations, and then the workspace.
class Execution final : public gpu::LibraryCall {
 public:
  Execution(const Cudnn& cudnn, const Operations& operations) : cudnn_(cudnn), values_(operations.values) {
    for (size_t i = 0; i < values_.size(); ++i) add_tensor(values_[i], static_cast<int64_t>(i) + 1, operations);
    std::vector<Handle> list;
    list.reserve(operations.list.size());
    for (const Operation& operation : operations.list) list.push_back(add_operation(operation, operations));
    Handle graph =
        add(kGraph).set_all(kGraphOps, kOfDescriptor, list).set(kGraphHandle, kOfHandle, cudnn.handle).finalize();
    engines_ = std::make_unique<Engines>(cudnn, graph, operations.may_use_tensor_cores);
    const Engines::Plan first = engines_->next(cudnn.most_workspace_bytes);
    if (first.handle == nullptr) fail(ErrorKind::Unsupported, engines_->last_refusal());
    plan_ = first.handle;
    workspace_bytes_ = first.workspace_bytes;
  }
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  ~Execution() override {
    const Context::Current current(cudnn_.context);
    engines_.reset();
    while (!descriptors_.empty()) descriptors_.pop_back();
  }

  int64_t workspace_bytes() const { return workspace_bytes_; }

  bool run(std::span<const uint64_t> addresses) const override {
    std::vector<const void*> pointers;
    pointers.reserve(ids_.size());
    for (const int64_t id : ids_) {
      const Value& value = values_[id - 1];
      pointers.push_back(value.number ? &*value.number : as_pointer(addresses[value.operand]));
    }
    const Context::Current current(cudnn_.context);
    Descriptor pack(cudnn_, kPack, ErrorKind::Value);
    pack.set_all(kPackIds, kOfInt64, ids_).set_all(kPackPointers, kOfPointer, pointers);
    pack.set(kPackWorkspace, kOfPointer, as_pointer(addresses.back())).finalize();
    const std::lock_guard lock(cudnn_.handle_mutex);
    const Api& api = cudnn_.api;
    cudnn_.expect(api.cudnnSetStream(cudnn_.handle, cudnn_.context.stream()), "cudnnSetStream", ErrorKind::Value);
    for (; plan_ != nullptr; plan_ = engines_->next(workspace_bytes_).handle) {
      const Status status = api.cudnnBackendExecute(cudnn_.handle, plan_, pack.handle());
      if (!is_refusal(status)) {
        cudnn_.expect(status, "cudnnBackendExecute", ErrorKind::Value);
        return true;
      }
      if (cudnn_.context.is_recording()) break;
    }
    return false;
  }

 private:
  Descriptor& add(int type) { return descriptors_.emplace_back(cudnn_, type); }

  void add_tensor(const Value& value, int64_t id, const Operations& operations) {
    const bool is_virtual = value.operand < 0 && !value.number;
    const int64_t alignment =
        gpu::promised_alignment(value.operand < 0 ? Operand{} : operations.operands[value.operand]);
    Descriptor& tensor = add(kTensor).set(kTensorType, kOfDataType, value.type).set(kTensorId, kOfInt64, id);
    tensor.set_all(kTensorSizes, kOfInt64, value.layout.sizes).set_all(kTensorStrides, kOfInt64, value.layout.strides);
    tensor.set(kTensorAlignment, kOfInt64, alignment);
    if (is_virtual) tensor.set(kTensorIsVirtual, kOfBool, true);
    if (value.number) tensor.set(kTensorIsByValue, kOfBool, true);
    tensors_.push_back(tensor.finalize());
    if (!is_virtual) ids_.push_back(id);
  }

  Descriptor& add_linked(const Operation& operation, std::span<const int> attributes) {
    Descriptor& made = add(operation.kind);
    for (size_t i = 0; i < attributes.size(); ++i) made.link(attributes[i], tensors_[operation.values[i]]);
    return made;
  }

  Handle add_operation(const Operation& operation, const Operations& operations) {
    const int type = operation.compute_type;
    if (operation.kind == kReshapeOp) return add_linked(operation, std::array{kReshapeX, kReshapeY}).finalize();
    if (operation.kind == kMatmulOp) {
      Handle settings = add(kMatmul).set(kMatmulComputeType, kOfDataType, type).finalize();
      return add_linked(operation, std::array{kMatmulA, kMatmulB, kMatmulC}).link(kMatmulSettings, settings).finalize();
    }
    if (operation.kind == kReductionOp) {
      Descriptor& settings = add(kReduction).set(kReductionComputeType, kOfDataType, type);
      settings.set(kReductionMode, kOfReductionMode, operation.mode).finalize();
      return add_linked(operation, std::array{kReductionX, kReductionY})
          .link(kReductionSettings, settings.handle())
          .finalize();
    }
    if (operation.kind != kPointwiseOp) return add_convolution(operation, operations);
    Descriptor& settings = add(kPointwise).set(kPointwiseMode, kOfPointwiseMode, operation.mode);
    if (operation.axis >= 0) settings.set(kPointwiseAxis, kOfInt64, operation.axis);
    settings.set(kPointwiseComputeType, kOfDataType, type).finalize();
    std::vector attributes{kPointwiseX, kPointwiseB, kPointwiseT};
    attributes.resize(operation.values.size());
    attributes.back() = kPointwiseY;
    return add_linked(operation, attributes).link(kPointwiseSettings, settings.handle()).finalize();
  }

  Handle add_convolution(const Operation& operation, const Operations& operations) {
    Handle settings = add(kConv)
                          .set(kConvComputeType, kOfDataType, operation.compute_type)
                          .set(kConvMode, kOfConvMode, kCrossCorrelation)
                          .set(kConvRank, kOfInt64, static_cast<int64_t>(operations.stride.size()))
                          .set_all(kConvPaddingBefore, kOfInt64, operations.padding)
                          .set_all(kConvPaddingAfter, kOfInt64, operations.padding)
                          .set_all(kConvDilations, kOfInt64, operations.dilation)
                          .set_all(kConvStrides, kOfInt64, operations.stride)
                          .finalize();
    const ConvAttributes& names = *std::ranges::find(kConvAttributes, operation.kind, &ConvAttributes::kind);
    Descriptor& made = add_linked(operation, names.tensors).link(names.settings, settings);
    if (operation.compute_type == kFloat64) {
      return made.set(names.alpha, kOfDouble, 1.0).set(names.beta, kOfDouble, 0.0).finalize();
    }
    return made.set(names.alpha, kOfFloat, 1.0F).set(names.beta, kOfFloat, 0.0F).finalize();
  }

  const Cudnn& cudnn_;
  const std::vector<Value> values_;
  std::deque<Descriptor> descriptors_;  // cuDNN does not say which a plan still needs
  std::vector<Handle> tensors_;
  Dims ids_;  // of the values that are not virtual
  int64_t workspace_bytes_ = 0;
  // These two change under the handle's mutex.
  std::unique_ptr<Engines> engines_;
  mutable Handle plan_ = nullptr;
};

}  // namespace

Cudnn::Cudnn(const Context& gpu_context, const Api& functions, int64_t workspace_limit)
    : context(gpu_context), api(functions), most_workspace_bytes(workspace_limit) {
  const Context::Current current(context);
  expect(api.cudnnCreate(&handle), "cudnnCreate", ErrorKind::Unsupported);
}

void Cudnn::expect(Status status, std::string_view call, ErrorKind kind) const {
  if (status == 0) return;
  std::array<char, 256> details{};
  api.cudnnGetLastErrorString(details.data(), details.size() - 1);
  fail(status == kOutOfDeviceMemory ? ErrorKind::Memory : kind, call, " gave ", api.cudnnGetErrorString(status), " (",
       status, ")", details[0] != 0 ? ": " : "", details.data());
}

gpu::LibraryStep Cudnn::prepare(Operations operations, Buffers& buffers) const {
  const Context::Current current(context);
  const std::lock_guard lock(handle_mutex);
  const auto call = std::make_shared<const Execution>(*this, operations);
  operations.operands.push_back(gpu::add_workspace(buffers, call->workspace_bytes()));
  return {.name = std::move(operations.name),
          .call = call,
          .operands = std::move(operations.operands),
          .after = std::move(operations.after)};
}

}  // namespace weft::cuda::dnn
