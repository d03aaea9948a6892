// A configuration and an engine keep their place in state().engines as their type.
#include <algorithm>

#include "emulator/cudnn_graph.h"

namespace weft::emulator {
namespace {

namespace dnn = cuda::dnn;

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
    *count = has_engine(operations_of(asked.linked(dnn::kHeuristicGraph))) ? std::ssize(state().engines) : 0;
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
              run_graph(operations_of(configuration.linked(dnn::kHeuristicGraph)), pointers,
                        std::ranges::count(state().engines.at(configuration.type), dnn::kUsesTensorCores) > 0);
              ++state().library_calls;
              state().last_engine = configuration.type;
            });
          }};
  return api;
}

}  // namespace weft::emulator
