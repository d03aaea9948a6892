#include "devices/cpu/lone_step.h"

#include "devices/cpu/prefetch.h"

namespace weft::cpu {

void LoneStep::follow(LoneStep* before) const {
  if (before == nullptr) return;
  const auto add_bytes = [&](const void* first, size_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(first);
    for (uintptr_t line = begin / kCacheLine * kCacheLine; line < begin + bytes; line += kCacheLine) {
      if (before->next_count < next_lines.size()) before->next_lines[before->next_count++] = line;
    }
  };
  const auto add_items = [&](const auto& items) { add_bytes(items.data(), std::span(items).size_bytes()); };
  add_bytes(this, sizeof(*this));
  add_items(compiled.call.inputs);
  add_items(compiled.call.outputs);
  for (const auto& entry : compiled.kernels) {
    constexpr size_t kUsualKernelBytes = 256;
    add_bytes(&entry, sizeof(entry));
    add_bytes(entry.second.kernel.get(), kUsualKernelBytes);
  }
  if (compiled.epilogue) add_bytes(compiled.epilogue.get(), sizeof(Epilogue));
  if (compiled.loop) add_bytes(compiled.loop.get(), sizeof(LoopProgram));
  if (const LoopProgram* const program = compiled.program()) {
    add_items(program->space.loop.sizes);
    add_items(program->stores);
    add_items(program->ops);
    add_items(program->streams);
    for (const Stream& stream : program->streams) add_items(stream.place.strides);
  }
}

void LoneStep::run(const Frame& frame) const {
  for (const uintptr_t line : std::span(next_lines).first(next_count)) prefetch_to_read(line);
  compiled.run(frame);
}

}  // namespace weft::cpu
