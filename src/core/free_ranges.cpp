#include "core/free_ranges.h"

#include <algorithm>
#include <utility>

namespace weft {

// A treap: a search tree by offset and a heap by random priority, which keeps it balanced.
struct FreeRanges::Node {
  using Tree = std::unique_ptr<Node>;

  int64_t offset;
  int64_t length;
  uint64_t priority;
  int64_t longest = length;  // in its subtree
  Tree below{};
  Tree above{};

  static int64_t longest_in(const Tree& tree) { return tree ? tree->longest : 0; }

  void update() { longest = std::max({length, longest_in(below), longest_in(above)}); }

  // Every offset of `low` is below those of `high`.
  static Tree joined(Tree low, Tree high) {
    if (!low || !high) return low ? std::move(low) : std::move(high);
    if (low->priority > high->priority) {
      low->above = joined(std::move(low->above), std::move(high));
      low->update();
      return low;
    }
    high->below = joined(std::move(low), std::move(high->below));
    high->update();
    return high;
  }

  static void split(Tree tree, int64_t offset, Tree& low, Tree& high) {
    if (!tree) return;
    const bool is_low = tree->offset < offset;
    Tree& whole = is_low ? low : high;
    whole = std::move(tree);
    Tree& rest = is_low ? whole->above : whole->below;
    split(std::exchange(rest, nullptr), offset, is_low ? rest : low, is_low ? high : rest);
    whole->update();
  }

  static void insert(Tree& tree, Tree node) {
    if (tree && tree->priority > node->priority) {
      Tree& side = node->offset < tree->offset ? tree->below : tree->above;
      insert(side, std::move(node));
    } else {
      split(std::exchange(tree, nullptr), node->offset, node->below, node->above);
      tree = std::move(node);
    }
    tree->update();
  }

  // Moves the ends of the range that begins at `key`, which must keep its place in the order. An empty one is removed.
  static void resize(Tree& tree, int64_t key, int64_t offset, int64_t length) {
    if (key != tree->offset) {
      resize(key < tree->offset ? tree->below : tree->above, key, offset, length);
    } else if (length == 0) {
      tree = joined(std::move(tree->below), std::move(tree->above));
      return;
    } else {
      tree->offset = offset;
      tree->length = length;
    }
    tree->update();
  }

  static void in_order(const Tree& tree, const std::function<void(int64_t, int64_t)>& visit) {
    if (!tree) return;
    in_order(tree->below, visit);
    visit(tree->offset, tree->length);
    in_order(tree->above, visit);
  }
};

FreeRanges::FreeRanges(int64_t size) { give_back(0, size); }

FreeRanges::FreeRanges(FreeRanges&&) noexcept = default;

FreeRanges::~FreeRanges() = default;

std::optional<int64_t> FreeRanges::take(int64_t length) {
  if (longest() < length) return std::nullopt;
  const Node* node = root_.get();
  while (Node::longest_in(node->below) >= length || node->length < length) {
    node = (Node::longest_in(node->below) >= length ? node->below : node->above).get();
  }
  const int64_t offset = node->offset;
  Node::resize(root_, offset, offset + length, node->length - length);
  return offset;
}

void FreeRanges::give_back(int64_t offset, int64_t length) {
  const Node* before = nullptr;
  const Node* after = nullptr;
  for (const Node* node = root_.get(); node != nullptr;) {
    if (node->offset + node->length == offset) before = node;
    if (node->offset == offset + length) after = node;
    node = (offset < node->offset ? node->below : node->above).get();
  }
  if (before != nullptr) {
    const int64_t whole = before->length + length + (after != nullptr ? after->length : 0);
    if (after != nullptr) Node::resize(root_, after->offset, 0, 0);
    Node::resize(root_, before->offset, before->offset, whole);
  } else if (after != nullptr) {
    Node::resize(root_, after->offset, offset, length + after->length);
  } else {
    // Two rounds of multiplying and folding, so that no pattern of frees lines up with the priorities.
    uint64_t priority = ++nodes_made_;
    for (int round = 0; round < 2; ++round) {
      priority *= 0x9e3779b97f4a7c15;
      priority ^= priority >> 32;
    }
    Node::insert(root_, std::make_unique<Node>(Node{offset, length, priority}));
  }
}

int64_t FreeRanges::longest() const { return Node::longest_in(root_); }

void FreeRanges::for_each(const std::function<void(int64_t, int64_t)>& visit) const { Node::in_order(root_, visit); }

}  // namespace weft
