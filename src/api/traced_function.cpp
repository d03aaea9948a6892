#include "api/traced_function.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_set>

#include "api/aliasing.h"
#include "api/trace.h"

namespace weft::v1::detail {

// Safe under threads.
class TraceCache {
 public:
  // If there is a trace, appends what it captured to `bindings`, which hold the arguments.
  std::shared_ptr<const TracedFunction> find(const std::string& signature, Bindings& bindings) {
    const std::scoped_lock lock(mutex_);
    const size_t arguments = bindings.tensors.size();
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      if (entry->signature != signature) {
        ++entry;
        continue;
      }
      const bool is_current = append_captures(*entry, bindings.tensors);
      if (is_current && overlap_pattern(bindings.tensors) == entry->overlap) {
        entries_.splice(entries_.begin(), entries_, entry);
        return entry->function;
      }
      bindings.tensors.resize(arguments);
      entry = is_current ? std::next(entry) : entries_.erase(entry);
    }
    return nullptr;
  }

  void insert(std::string signature, const Invocation& first, size_t arguments, uint64_t trace) {
    Entry entry{std::move(signature), overlap_pattern(first.bindings.tensors), {}, first.function};
    for (const Tensor& tensor : std::span(first.bindings.tensors).subspan(arguments)) {
      const std::shared_ptr<Internals::Impl>& impl = Internals::impl(tensor);
      entry.captures.push_back({impl, impl->made_in == trace ? impl : nullptr, impl->rebinds});
    }
    const std::scoped_lock lock(mutex_);
    entries_.push_front(std::move(entry));
    if (entries_.size() > kMostSignatures) entries_.pop_back();
  }

 private:
  // The function reaches a captured tensor through some handle. If the tensor is gone, or a handle was pointed away
  // from it, the function may now reach another one, and only tracing it again can tell.
  struct Capture {
    std::weak_ptr<Internals::Impl> tensor;
    std::shared_ptr<Internals::Impl> owned;  // a constant that the function made itself
    uint64_t rebinds;
  };
  struct Entry {
    std::string signature;
    Dims overlap;
    std::vector<Capture> captures;
    std::shared_ptr<const TracedFunction> function;
  };

  static bool append_captures(const Entry& entry, std::vector<Tensor>& tensors) {
    for (const Capture& capture : entry.captures) {
      std::shared_ptr<Internals::Impl> impl = capture.tensor.lock();
      if (impl == nullptr || impl->rebinds != capture.rebinds) return false;
      Internals::point(tensors.emplace_back(), std::move(impl));
    }
    return true;
  }

  std::mutex mutex_;
  std::list<Entry> entries_;  // most recent first
};

namespace {

// Runs the body on stand-ins for its arguments. `targets` gets one entry for each of `parameters`.
Box trace_body(Trace& trace, const Body& body, std::vector<Tensor> parameters, const Box& arguments,
               std::vector<Derivative::GradientRequest>& targets) {
  const Trace::Open open(trace);
  const Box stand_ins = arguments.copy();
  const Leaves leaves = leaves_of(stand_ins);
  for (Tensor& parameter : parameters) trace.bind_argument(parameter, "vjp");
  for (Tensor* tensor : leaves.tensors) trace.bind_argument(*tensor, "compile");
  for (Number* number : leaves.numbers) trace.bind_argument(*number);
  for (const Tensor& parameter : parameters) {
    targets.push_back(
        {trace.mark_input(parameter, "vjp"), data_of(parameter, "vjp").type(), trace.order_of(parameter)});
  }
  return body(stand_ins);
}

void append_left_behind(const Trace& trace, std::vector<Tensor>& results) {
  std::unordered_set<const Internals::Impl*> listed;
  for (const Tensor& result : results) listed.insert(Internals::impl(result).get());
  for (const Tensor& live : trace.live_tensors()) {
    if (!listed.contains(Internals::impl(live).get())) results.push_back(live);
  }
}

Invocation trace_function(Trace& trace, const Body& body, const Box* wrt, const Box& arguments) {
  auto function = std::make_shared<TracedFunction>();
  std::vector<Derivative::GradientRequest> targets;
  function->result =
      trace_body(trace, body, wrt != nullptr ? parameters(*wrt) : std::vector<Tensor>{}, arguments, targets);
  for (const Number* number : leaves_of(function->result).numbers) {
    check(Internals::trace(*number) == 0, "compile: the function returns a Number argument, expected a tensor");
  }
  Structure structure = wrt != nullptr ? structure_of(function->result) : Structure{};
  std::vector<Tensor> results = take_tensors(function->result);
  const size_t returned = results.size();
  if (trace.use() == Trace::Use::Once) append_left_behind(trace, results);
  function->recording = trace.finish(results);
  if (wrt != nullptr) {
    function->derivative = std::make_unique<Derivative>(trace, function->recording, std::move(structure),
                                                        std::span(results).first(returned), std::move(targets));
  }
  if (trace.use() == Trace::Use::Once) return {function, trace.bindings(), std::move(results)};

  results.clear();
  if (const std::vector<Tensor> live = trace.live_tensors(); !live.empty()) {
    fail(ErrorKind::Value, "compile: the function kept a ", data_of(live[0], "compile").type(),
         " that it made, which later calls could not update; return it, or write it to a tensor with copy_()");
  }
  return {function, trace.bindings()};
}

}  // namespace

std::vector<Tensor> Invocation::finish(std::span<const GraphValue> outputs) const {
  std::vector<Tensor> tensors = function->recording.results_from(bindings, outputs);
  for (size_t i = 0; i < left_behind.size(); ++i) {
    const std::shared_ptr<Internals::Impl>& impl = Internals::impl(left_behind[i]);
    if (impl != nullptr && impl->data.trace != 0) impl->data = Internals::impl(tensors[i])->data;
  }
  return tensors;
}

Invocation prepare(TraceCache* cache, const Body& body, const Box* wrt, const Box& arguments) {
  if (cache == nullptr) {
    Trace trace(Trace::Use::Once);
    return trace_function(trace, body, wrt, arguments);
  }

  // In the order in which trace_body() binds them.
  Bindings bindings;
  std::string signature;
  if (wrt != nullptr) bindings.tensors = leaves_of(*wrt, &signature).parameters();
  signature += wrt != nullptr ? "vjp" : "call";
  const Leaves leaves = leaves_of(arguments, &signature);
  for (const Tensor* tensor : leaves.tensors) {
    if (tensor->defined()) bindings.tensors.push_back(*tensor);
  }
  for (const Number* number : leaves.numbers) bindings.numbers.push_back(Internals::scalar(*number));
  if (auto function = cache->find(signature, bindings)) return {std::move(function), std::move(bindings)};

  // No lock is held, so the function may do as it likes. Threads that race here each trace it.
  Trace trace(Trace::Use::Kept);
  Invocation first = trace_function(trace, body, wrt, arguments);
  cache->insert(std::move(signature), first, bindings.tensors.size(), trace.id());
  return first;
}

std::shared_ptr<TraceCache> make_trace_cache() { return std::make_shared<TraceCache>(); }

bool is_tracing() { return Trace::current() != nullptr; }

Box call_compiled(TraceCache& cache, const Body& body, const Box& arguments) {
  const Invocation call = prepare(&cache, body, nullptr, arguments);
  return with_tensors(call.function->result, call.finish(call.function->recording.run(call.bindings)));
}

}  // namespace weft::v1::detail
