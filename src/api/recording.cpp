#include "api/recording.h"

#include <mutex>
#include <unordered_map>

namespace weft::v1::detail {

std::shared_ptr<const Graph> interned(const Graph& graph) {
  struct Table {
    std::mutex mutex;
    std::unordered_multimap<uint64_t, std::weak_ptr<const Graph>> by_hash;
    size_t size_after_sweep = 0;
  };
  static Table& table = *new Table;  // never destroyed: other threads may outlive main
  const std::scoped_lock lock(table.mutex);
  for (auto [slot, end] = table.by_hash.equal_range(graph.hash()); slot != end; ++slot) {
    if (auto known = slot->second.lock(); known != nullptr && *known == graph) return known;
  }
  if (table.by_hash.size() > 2 * table.size_after_sweep) {
    std::erase_if(table.by_hash, [](const auto& slot) { return slot.second.expired(); });
    table.size_after_sweep = table.by_hash.size();
  }
  auto made = std::make_shared<const Graph>(graph);
  table.by_hash.emplace(graph.hash(), made);
  return made;
}

TensorData base_of(const Tensor& tensor) {
  TensorData data = Internals::impl(tensor)->data;
  data.views.clear();
  return data;
}

std::vector<GraphValue> run_graph(const weft::Device& device, const std::shared_ptr<const Graph>& graph,
                                  std::vector<RunValue> inputs, const GraphCallOptions& options) {
  if (graph->outputs().empty()) return {};
  const std::shared_ptr<const Threads> threads = current_threads();
  std::vector<RunValue> outputs =
      weft::run(device, graph, std::move(inputs),
                {.threads = threads.get(), .seed = options.is_random ? next_seed() : 0, .frozen = options.frozen});
  std::vector<GraphValue> values;
  values.reserve(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (auto* tensor = std::get_if<weft::Tensor>(&outputs[i])) {
      values.emplace_back(graph->outputs()[i].overwrites_input ? Tensor() : adopt(device, std::move(*tensor)));
    } else {
      values.emplace_back(std::get<Scalar>(outputs[i]));
    }
  }
  return values;
}

std::vector<GraphValue> RecordedCall::run(const Bindings& bindings) const {
  std::vector<RunValue> values;
  values.reserve(inputs.size());
  for (const Input& input : inputs) {
    if (input.is_number) {
      values.emplace_back(bindings.numbers[input.binding]);
    } else {
      values.emplace_back(Internals::impl(bindings.tensors[input.binding])->data.base);
    }
  }
  for (const int binding : written) ++*Internals::impl(bindings.tensors[binding])->data.writes;
  return run_graph(*device, graph, std::move(values), {.is_random = is_random});
}

std::vector<Tensor> RecordedCall::results_from(const Bindings& bindings, std::span<const GraphValue> outputs) const {
  std::vector<Tensor> tensors;
  tensors.reserve(results.size());
  for (const Result& result : results) {
    if (result.binding < 0 && (result.output < 0 || result.views.empty())) {
      tensors.push_back(result.output < 0 ? Tensor() : std::get<Tensor>(outputs[result.output]));
      continue;
    }
    TensorData data =
        base_of(result.binding >= 0 ? bindings.tensors[result.binding] : std::get<Tensor>(outputs[result.output]));
    for (const View& view : result.views) data = viewed(std::move(data), view);
    data.read_only = result.read_only;
    tensors.push_back(make_tensor(std::move(data)));
  }
  return tensors;
}

}  // namespace weft::v1::detail
