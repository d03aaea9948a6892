// Lets tests/python/export/test_export.py use the public API. It reads commands, and answers each with a line of JSON.
//   load PATH | save PATH | input NAME DTYPE RANK SIZES... VALUES... | run TRAINING | weights | grad TRAINING OUTPUT |
//   step RATE
// grad is that of the output's mean square. step is one of SGD with momentum, on the cross entropy with the input
// "labels".
#include <weft/weft.h>

#include <iomanip>
#include <iostream>
#include <optional>

namespace {

template <class T>
T next() {
  T value{};
  if (!(std::cin >> value)) throw std::runtime_error("a command ends too early");
  return value;
}

template <class T>
std::vector<T> next_list(int64_t count) {
  std::vector<T> values(count);
  for (T& value : values) value = next<T>();
  return values;
}

template <class T>
void print_list(const std::vector<T>& values) {
  for (size_t i = 0; i < values.size(); ++i) std::cout << (i == 0 ? "" : ",") << values[i];
}

class Session {
 public:
  weft::NamedTensors perform(const std::string& command) {
    if (command == "load") {
      module_ = weft::load(next<std::string>(), device_);
      optimiser_.reset();
    } else if (command == "input") {
      read_input();
    } else if (!module_) {
      throw std::runtime_error("no model is loaded");
    } else {
      return use(*module_, command);
    }
    return {};
  }

 private:
  weft::NamedTensors use(const weft::Module& module, const std::string& command) {
    if (command == "run") return module.run(inputs_, next<bool>());
    if (command == "weights") return module.weights();
    if (command == "grad") {
      const bool training = next<bool>();
      const auto name = next<std::string>();
      const auto mean_square = [&] {
        const weft::Tensor output = module.run(inputs_, training).at(name);
        return weft::mean(output * output);
      };
      return weft::grad(mean_square, module).second.weights();
    }
    if (command == "step") {
      if (!optimiser_) optimiser_.emplace(module, weft::optim::SGDSettings{.momentum = 0.9});
      const auto [loss, gradient] =
          weft::grad([&] { return weft::nn::cross_entropy(module(inputs_.begin()->second, true), labels_); }, module);
      optimiser_->step(gradient, next<double>());
      return {{"loss", loss}};
    }
    if (command != "save") throw std::runtime_error("no such command: " + command);
    module.save(next<std::string>());
    return {};
  }

  void read_input() {
    const auto name = next<std::string>();
    const auto dtype = static_cast<weft::DType>(next<int>());
    const weft::Dims sizes = next_list<int64_t>(next<int64_t>());
    int64_t count = 1;
    for (const int64_t size : sizes) count *= size;
    (name == "labels" ? labels_ : inputs_[name]) = weft::tensor(next_list<double>(count), sizes).to(dtype).to(device_);
  }

  weft::Device device_ = weft::Device::offered()[0];
  std::optional<weft::Module> module_;
  std::optional<weft::optim::SGD> optimiser_;
  weft::NamedTensors inputs_;
  weft::Tensor labels_;
};

void print(const weft::NamedTensors& tensors) {
  const char* separator = "";
  std::cout << "{" << std::setprecision(17);
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) continue;
    std::cout << separator << std::quoted(name) << ":[[";
    print_list(tensor.sizes());
    std::cout << "],\"";
    print_list(tensor.to_vector<double>());
    std::cout << "\"]";
    separator = ",";
  }
  std::cout << "}\n" << std::flush;
}

}  // namespace

int main() {
  try {
    std::ios::sync_with_stdio(false);
    Session session;
    for (std::string command; std::cin >> command;) {
      try {
        print(session.perform(command));
      } catch (const weft::Error& error) {
        std::cout << std::quoted(error.what()) << "\n" << std::flush;
      }
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
