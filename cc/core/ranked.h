// A value and its place, ordered as a top-k ranks them, and heaps of them.
#pragma once

#include "core/portable.h"

namespace jax_ops {

// NaN ranks first, the two zeros are equal, and among equals the lower index wins.
template <class Acc>
struct alignas(2 * sizeof(Acc)) Ranked {
  using Bits = Conditional<sizeof(Acc) == 8, uint64_t, uint32_t>;
  // A larger key is a better rank.
  using Key = Conditional<sizeof(Acc) == 8, unsigned __int128, uint64_t>;

  Acc value;
  Conditional<sizeof(Acc) == 8, int64_t, int32_t> index;

  JAX_OPS_SHARED static Ranked unfilled() { return {-__builtin_huge_valf(), 0x7fffffff}; }

  JAX_OPS_SHARED bool outranks(const Ranked& other) const {
    const bool ties = value == other.value || (value != value && other.value != other.value);
    return ties ? index < other.index : !(value <= other.value) && other.value == other.value;
  }

  JAX_OPS_SHARED void merge(const Ranked& other) {
    if (other.outranks(*this)) value = other.value, index = other.index;
  }

  JAX_OPS_SHARED Key key() const {
    const Bits bits = bit_cast<Bits>(value);
    const Bits order = value != value ? ~Bits{0} : (bits >= kSign ? kSign - bits : bits) + kSign;
    return Key{order} << 32 | static_cast<uint32_t>(~index);
  }

  JAX_OPS_SHARED static Ranked of(Key key) {
    const auto order = static_cast<Bits>(key >> 32);
    return {bit_cast<Acc>(order >= kSign ? order ^ kSign : 0 - order), ~static_cast<int>(key)};
  }

 private:
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
};

// A row of results, as a list of entries.
template <class Acc>
struct BestRow {
  Acc* values;
  int* indices;

  JAX_OPS_SHARED Ranked<Acc> get(uint32_t i) const { return {values[i], indices[i]}; }
  JAX_OPS_SHARED void set(uint32_t i, Ranked<Acc> entry) const {
    values[i] = entry.value, indices[i] = static_cast<int>(entry.index);
  }
};

// A GPU's workspace for the k best. Each block has its own part, with a list for each thread of
// each row.
struct BestSpace {
  int k;  // 0 if they are not wanted.
  void* lists;
  uint32_t block_entries, pitch;

  // How many entries a row may keep when its lists are shrunk, and how many make one list too long.
  JAX_OPS_SHARED int kept() const { return k + k / 4; }
  JAX_OPS_SHARED int crowded() const { return kept() + 8; }
};

// A binary heap in a `List`, which has `get(i)` and `set(i, entry)`.
template <class List, bool kBestOnTop>
struct Heap {
  List list;
  int size;

  // Puts `entry` in place of the one at `place`, below which all is in order.
  template <class Entry>
  JAX_OPS_SHARED void replace(uint32_t place, Entry entry) const {
    const auto is_above = [](const Entry& a, const Entry& b) {
      return kBestOnTop ? a.outranks(b) : b.outranks(a);
    };
    const uint32_t end = size;
    for (uint32_t child; (child = 2 * place + 1) < end; place = child) {
      Entry upper = list.get(child);
      const uint32_t sibling = min(child + 1, end - 1);
      const Entry right = list.get(sibling);
      if (is_above(right, upper)) upper = {right.value, right.index}, child = sibling;
      if (!is_above(upper, entry)) break;
      list.set(place, upper);
    }
    list.set(place, entry);
  }

  JAX_OPS_SHARED void build() const {
    for (int place = size / 2 - 1; place >= 0; --place) replace(place, list.get(place));
  }

  JAX_OPS_SHARED void pop() { --size, replace(0, list.get(size)); }

  // Empties the heap, and leaves in its list what was on top last.
  JAX_OPS_SHARED void sort() {
    while (size > 1) {
      const auto top = list.get(0);
      pop();
      list.set(size, top);
    }
  }
};

}  // namespace jax_ops
