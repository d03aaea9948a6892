#include "ops/gradients/rematerialisation.h"

#include <algorithm>
#include <map>
#include <span>

#include "ops/gradients/tape.h"

namespace weft::ops {
namespace {

// In additions for each element. It holds a norm and a GELU.
constexpr int kDearestChain = 64;
// How many of the next needed tensors are asked whether they would share a chain's start.
constexpr size_t kNeighbours = 16;

class Rematerialisation {
 public:
  explicit Rematerialisation(const std::function<Activation(int)>& describe) : describe_(describe) {}

  std::set<int> choose(const std::vector<int>& needed) {
    std::vector<int> candidates;
    for (const int id : behind_views(needed)) {
      if (at(id).cost.has_value() && at(id).holder == Holder::Nobody) {
        candidates.push_back(id);
      } else {
        saved_.insert(id);
      }
    }
    for (size_t i = 0; i < candidates.size(); ++i) {
      const std::span<const int> rest = std::span(candidates).subspan(i + 1);
      Chain chain = chain_to(candidates[i]);
      if (!is_cheaper(chain, candidates[i], rest.first(std::min(rest.size(), kNeighbours))))
        chain = {{smallest_source(candidates[i])}};
      saved_.merge(chain.starts);
    }
    return std::move(saved_);
  }

 private:
  struct Chain {
    std::set<int> starts;
    int cost = 0;
  };

  const Activation& at(int id) { return known_.contains(id) ? known_.at(id) : known_[id] = describe_(id); }
  bool is_free(int id) { return saved_.contains(id) || at(id).holder == Holder::Keeper; }

  // The tensors at which walks back from `pending` first stop.
  std::set<int> walk(std::vector<int> pending, const std::function<bool(int)>& stops) {
    std::set<int> seen;
    std::set<int> ends;
    while (!pending.empty()) {
      const int id = pending.back();
      pending.pop_back();
      if (!seen.insert(id).second) continue;
      if (stops(id)) {
        ends.insert(id);
      } else {
        pending.insert(pending.end(), at(id).reads.begin(), at(id).reads.end());
      }
    }
    return ends;
  }

  std::set<int> behind_views(const std::vector<int>& ids) {
    return walk(ids, [&](int id) { return !at(id).is_never_saved; });
  }

  Chain chain_to(int end, std::optional<int> stop = {}) {
    Chain chain;
    chain.starts = walk({end}, [&](int id) {
      if (!at(id).cost || is_free(id) || id == stop || chain.cost > kDearestChain) return true;
      chain.cost += at(id).cost.value_or(0);
      return false;
    });
    return chain;
  }

  // A tensor that only repeats a smaller one, as grouped keys do, is made again from that.
  int smallest_source(int end) {
    int smallest = end;
    for (int id = end; at(id).cost == 0 && at(id).reads.size() == 1;) {
      id = at(id).reads[0];
      const Activation& source = at(id);
      if (!source.is_never_saved && source.holder <= Holder::Keeper && source.bytes < at(smallest).bytes) smallest = id;
    }
    return smallest;
  }

  bool is_cheaper(const Chain& chain, int end, std::span<const int> following) {
    std::vector<int> large;
    for (const int start : chain.starts) {
      const bool is_small = is_small_beside(at(start).elements, at(end).elements);
      if (!is_small) large.push_back(start);
      if (!is_free(start) && at(start).holder > (is_small ? Holder::Input : Holder::Nobody)) return false;
    }
    if (chain.cost > kDearestChain || large.size() > 1) return false;
    if (large.empty() || is_free(large[0])) return true;
    if (at(large[0]).bytes != at(end).bytes) return at(large[0]).bytes < at(end).bytes;
    const auto shares_start = [&](int other) { return chain_to(other, end).starts.contains(large[0]); };
    return chain.cost == 0 || std::ranges::any_of(following, shares_start);
  }

  const std::function<Activation(int)>& describe_;
  std::map<int, Activation> known_;
  std::set<int> saved_;
};

}  // namespace

std::optional<int> element_cost(const Program& program, ValueId value) {
  const auto elements = [&](ValueId id) { return element_count(program.type(id).sizes); };
  int total = 0;
  for (const Node* node : nodes_behind(program, {value})) {
    if (is_any_of<prim::Input, prim::Constant, prim::Iota, prim::View, prim::Reshape, prim::Complex>(node->primitive))
      continue;
    if (!is_any_of<prim::Map, prim::Cast>(node->primitive)) return std::nullopt;
    const auto* map = node->as<prim::Map>();
    total += map == nullptr || is_small_beside(elements(node->outputs[0]), elements(value)) ? 1 : map->op->cost;
  }
  return total;
}

std::set<int> choose_saved(const std::function<Activation(int)>& describe, const std::vector<int>& needed) {
  return Rematerialisation(describe).choose(needed);
}

}  // namespace weft::ops
