// Every reduction of a row at once, of which a call uses those that it wants.
//
// `Math` gives the types: on a GPU `Value` is a number, and on the CPU a vector with a row in each
// lane. It also has `splat`, `any`, `divide`, `exp`, `max_number` and `max_or_nan`.
#pragma once

#include "core/portable.h"
#include "core/reducers.h"

namespace jax_ops {

// What a kernel leaves for each part of a row. jax_ops/_src/core/reductions.py merges the parts.
// clang-format off
enum Field : int {
  kSum, kSquares, kCount, kMean, kDeviations, kProd, kLevel, kExponentials, kDepths,
  kMax, kMin, kAbsMax, kArgMax, kArgMin, kAbsArgMax, kDrift, kFields
};
constexpr const char* kFieldNames[kFields] = {
  "sum", "squares", "count", "mean", "deviations", "prod", "level", "exponentials", "depths",
  "max", "min", "abs_max", "argmax", "argmin", "abs_argmax", "drift"
};
// clang-format on

JAX_OPS_SHARED constexpr uint32_t bit(Field field) { return 1u << field; }

// The largest value and its first place. As in NumPy, NaN is the largest of all.
template <class Math>
struct Extreme {
  using V = typename Math::Value;
  V value;
  typename Math::Index index;

  // Places must come in rising order.
  JAX_OPS_SHARED void add(V other, int place) {
    const auto wins = !(other <= value) && value == value;
    value = wins ? other : value;
    index = wins ? typename Math::Index{} + place : index;
  }

  JAX_OPS_SHARED void merge(const Extreme& other) {
    const auto ties = other.value == value || (other.value != other.value && value != value);
    const auto wins = (ties && other.index < index) || (!(other.value <= value) && value == value);
    value = wins ? other.value : value;
    index = wins ? other.index : index;
  }
};

// The sum of exp(x - level), where the level follows the largest finite value so far. The two
// stay apart, because their logsumexp would round the sum away at a level such as -1e9.
template <class Math>
struct LogSumExp {
  using V = typename Math::Value;
  V level, sum;

  JAX_OPS_SHARED static LogSumExp identity() { return {Math::splat(-Math::kLargest), V{}}; }

  // Before values of which `largest` is the largest. Neither NaN nor infinity moves the level, so
  // they reach the sum as they are. It gives the factor by which the sum has shrunk.
  JAX_OPS_SHARED V make_room(V largest) { return make_room(largest, Exp{}); }

  // The same for an exponential of another base.
  template <class Exponential>
  JAX_OPS_SHARED V make_room(V largest, Exponential exp) {
    const V top = Math::splat(Math::kLargest);
    const V next = largest > level ? (largest < top ? largest : top) : level;
    const V factor = exp(level - next);
    sum *= factor, level = next;
    return factor;
  }

  JAX_OPS_SHARED void merge(const LogSumExp& other) {
    make_room(other.level);
    sum += other.sum * Math::exp(other.level - level);
  }

  struct Exp {
    JAX_OPS_SHARED V operator()(V x) const { return Math::exp(x); }
  };
};

template <class Math>
struct RowReducer {
  using V = typename Math::Value;
  V sum, squares, count, deviations, prod;
  // The mean is their sum. Counted from the first values' mean, its small steps are not lost.
  V anchor, offset;
  LogSumExp<Math> exponentials;
  V depths;  // The sum of exp(x - level) * (level - x), for an entropy.
  Extreme<Math> max, negated_min, abs_max;

  JAX_OPS_SHARED static RowReducer identity() {
    RowReducer reducer{};
    reducer.prod = Math::splat(1);
    reducer.exponentials = LogSumExp<Math>::identity();
    reducer.max.value = reducer.negated_min.value = Math::splat(-Math::kInfinity);
    return reducer;
  }

  // Adds values whose places, `place(i)`, rise. Only `added` of them count, and `leave_out(value)`
  // overwrites the others.
  template <int kValues, class Place, class LeaveOut>
  JAX_OPS_SHARED void add(uint32_t wanted, const V (&values)[kValues], V added, Place place,
                          LeaveOut leave_out) {
    const V lowest = Math::splat(-Math::kInfinity), one = Math::splat(1);
    const auto each = [&](auto use) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kValues; ++i) use(i, values[i]);
    };
    const auto total = [&](auto term) {
      // Adding -0 changes nothing, so the compiler drops it; adding 0 would change a -0.
      const V nothing = -V{};
      V chains[4] = {nothing, nothing, nothing, nothing};
      each([&](int i, V x) { chains[i % 4] += term(x); });
      return (chains[0] + chains[1]) + (chains[2] + chains[3]);
    };

    if (wanted & (bit(kSum) | bit(kMean) | bit(kSquares) | bit(kAbsMax))) {
      leave_out(V{});
      if (wanted & bit(kSquares)) squares += total([](V x) { return x * x; });
      if (wanted & bit(kAbsMax)) each([&](int i, V x) { abs_max.add(x < 0 ? -x : x, place(i)); });
      const V part = total([](V x) { return x; });
      sum += part;
      if (wanted & bit(kMean)) {
        const V inverse = Math::divide(one, added == 0 ? one : added), guess = part * inverse;
        // Of a sum that overflowed, the deviations are infinite, and inf - inf must not hide that.
        leave_out(is_finite(guess) ? guess : V{});
        V squared = total([&](V x) { return (x - guess) * (x - guess); }), drift{};
        // A mean of many deviations would show its rounding. Then one more pass finds that, since
        // it is what the deviations sum to, as in `Moments::about`.
        if (const auto is_large = guess * part > 256 * squared;
            kValues > 1 && Math::any(is_large)) {
          const V excess = is_large ? total([&](V x) { return x - guess; }) : V{};
          drift = excess * inverse;
          squared = Math::max_or_nan(squared - excess * drift, V{});
        }
        merge_moments(added, guess, drift, squared);
      }
    }
    count += added;
    if (wanted & bit(kProd)) leave_out(one), each([&](int, V x) { prod *= x; });
    if (wanted & bit(kMin))
      leave_out(-lowest), each([&](int i, V x) { negated_min.add(-x, place(i)); });
    if (wanted & (bit(kMax) | bit(kLevel))) leave_out(lowest);
    if (wanted & bit(kArgMax)) {
      each([&](int i, V x) { max.add(x, place(i)); });
    } else if (wanted & bit(kMax)) {
      V chains[2] = {max.value, lowest};
      each([&](int i, V x) { chains[i % 2] = Math::max_or_nan(chains[i % 2], x); });
      max.value = Math::max_or_nan(chains[0], chains[1]);
    }
    if (wanted & bit(kLevel)) {
      V chains[2] = {lowest, lowest};
      each([&](int i, V x) { chains[i % 2] = Math::max_number(chains[i % 2], x); });
      const LogSumExp<Math> before = exponentials;
      exponentials.make_room(Math::max_number(chains[0], chains[1]));
      if (wanted & bit(kDepths)) {
        depths =
            at_own_level(before, depths) + total([&](V x) { return at_own_level({x, one}, V{}); });
      }
      exponentials.sum += total([&](V x) { return Math::exp(x - exponentials.level); });
    }
  }

  // `peer(x)` gives the other state's x, and is asked only for what is wanted.
  template <class Peer>
  JAX_OPS_SHARED void merge_with(uint32_t wanted, Peer peer) {
    if (wanted & (bit(kCount) | bit(kMean))) {
      const V other_count = peer(count);
      if (wanted & bit(kMean))
        merge_moments(other_count, peer(anchor), peer(offset), peer(deviations));
      count += other_count;
    }
    if (wanted & bit(kSum)) sum += peer(sum);
    if (wanted & bit(kSquares)) squares += peer(squares);
    if (wanted & bit(kProd)) prod *= peer(prod);
    if (wanted & bit(kLevel)) {
      const LogSumExp<Math> before = exponentials, other{peer(before.level), peer(before.sum)};
      exponentials.merge(other);
      if (wanted & bit(kDepths))
        depths = at_own_level(before, depths) + at_own_level(other, peer(depths));
    }
    const auto merge_extreme = [&](Field field, Extreme<Math>& own) {
      if (wanted & bit(field)) own.merge({peer(own.value), peer(own.index)});
    };
    merge_extreme(kMax, max), merge_extreme(kMin, negated_min), merge_extreme(kAbsMax, abs_max);
  }

  // Calls `store(field, value)` for each field.
  template <class Store>
  JAX_OPS_SHARED void finish(Store store) const {
    store(kSum, sum), store(kSquares, squares), store(kCount, count), store(kProd, prod);
    const V mean = anchor + offset;  // Its drift is what this sum rounds away.
    store(kMean, mean), store(kDrift, (anchor - mean) + offset), store(kDeviations, deviations);
    store(kLevel, exponentials.level), store(kExponentials, exponentials.sum);
    store(kDepths, depths);
    store(kMax, max.value), store(kMin, -negated_min.value), store(kAbsMax, abs_max.value);
    store(kArgMax, max.index), store(kArgMin, negated_min.index), store(kAbsArgMax, abs_max.index);
  }

 private:
  // A part's depths, measured from this state's level. Those of -inf are 0.
  JAX_OPS_SHARED V at_own_level(const LogSumExp<Math>& part, V part_depths) const {
    const V rise = exponentials.level - part.level, far = Math::splat(1e4);
    return Math::exp(-rise) * (part_depths + part.sum * (rise > far ? far : rise));
  }

  // Chan's update, as in `Moments` but with no branch, since lanes may differ.
  JAX_OPS_SHARED void merge_moments(V other_count, V other_anchor, V other_offset,
                                    V other_deviations) {
    anchor = count == 0 ? other_anchor : anchor;
    const V share = other_count == 0 ? V{} : Math::divide(other_count, count + other_count),
            delta = (other_anchor - anchor) + (other_offset - offset);
    // A mean is NaN only beside deviations that are NaN or infinite, and they tell which it is.
    deviations += other_deviations + Math::max_number(V{}, (delta * share) * (delta * count));
    offset += delta * share;
  }
};

}  // namespace jax_ops
