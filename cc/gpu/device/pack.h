// A few neighbouring elements as they lie in memory: the unit of every load and store.
#pragma once

#include "core/dtype.h"
#include "gpu/device/fragment.h"

namespace jax_ops::gpu {

// It holds plain words, because the compiler splits the access to a struct of 16-bit pairs.
template <class T, class Acc, int kCount>
struct alignas(clamp<int>(sizeof(T) * kCount, 4, 16)) Pack {
  static constexpr int kBytes = sizeof(T) * kCount;
  uint32_t words[(kBytes + 3) / 4];

  JAX_OPS_DEVICE static Pack load(const char* from) {
    if constexpr (kBytes < 4) return load(from, ~0u);
    return *reinterpret_cast<const Pack*>(from);
  }

  JAX_OPS_DEVICE void store(char* to) const {
    if constexpr (kBytes < 4) return store(to, ~0u);
    *reinterpret_cast<Pack*>(to) = *this;
  }

  JAX_OPS_DEVICE static Pack repeat(T element) {
    Pack pack{};
    unrolled<kCount>([&](int i) {
      __builtin_memcpy(reinterpret_cast<char*>(pack.words) + i * sizeof(T), &element, sizeof(T));
    });
    return pack;
  }

  JAX_OPS_DEVICE T first() const {
    T element;
    __builtin_memcpy(&element, words, sizeof(T));
    return element;
  }

  // One by one, the elements whose bits are set in `mask`. The rest load as 0.
  JAX_OPS_DEVICE static Pack load(const char* from, uint32_t mask) {
    Pack pack{};
    unrolled<kUnits>([&](int unit) {
      const uint32_t bits = covers(mask, unit) ? reinterpret_cast<const Unit*>(from)[unit] : 0;
      pack.words[unit / kUnitsPerWord] |= bits << shift(unit);
    });
    return pack;
  }

  JAX_OPS_DEVICE void store(char* to, uint32_t mask) const {
    unrolled<kUnits>([&](int unit) {
      const uint32_t bits = words[unit / kUnitsPerWord] >> shift(unit);
      if (covers(mask, unit)) reinterpret_cast<Unit*>(to)[unit] = static_cast<Unit>(bits);
    });
  }

  JAX_OPS_DEVICE void keep_only(uint32_t mask, const Pack& others = {}) {
    unrolled<kUnits>([&](int unit) {
      const uint32_t bits = uint32_t{static_cast<Unit>(~0u)} << shift(unit);
      const int word = unit / kUnitsPerWord;
      if (!covers(mask, unit)) words[word] = (words[word] & ~bits) | (others.words[word] & bits);
    });
  }

  JAX_OPS_DEVICE Fragment<Acc, kCount> widen() const {
    return Fragment<Acc, kCount>::generate([&](int i) -> Acc {
      if constexpr (kIsSame<T, BFloat16>) {
        return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
      } else if constexpr (kIsSame<T, Float16>) {
        return vendor::from_float16(static_cast<uint16_t>(words[i / 2] >> 16 * (i % 2)));
      } else if constexpr (kIsSame<T, float>) {
        return bit_cast<float>(words[i]);
      } else {
        return bit_cast<double>(uint64_t{words[2 * i + 1]} << 32 | words[2 * i]);
      }
    });
  }

  JAX_OPS_DEVICE static Pack round(const Fragment<Acc, kCount>& values) {
    Pack pack;
    unrolled<kBytes / 4>([&](int word) {
      if constexpr (kIsSame<T, BFloat16>) {
        pack.words[word] = vendor::to_bfloat16_pair(values[2 * word], values[2 * word + 1]);
      } else if constexpr (kIsSame<T, Float16>) {
        pack.words[word] = vendor::to_float16_pair(values[2 * word], values[2 * word + 1]);
      } else if constexpr (kIsSame<T, float>) {
        pack.words[word] = bit_cast<uint32_t>(static_cast<float>(values[word]));
      } else {
        pack.words[word] = bit_cast<uint64_t>(values[word / 2]) >> 32 * (word % 2);
      }
    });
    return pack;
  }

  // Makes the compiler widen the pack again, rather than keep the floats in twice the registers.
  JAX_OPS_DEVICE void keep_packed() {
    unrolled<kBytes / 4>([&](int word) { vendor::obscure(words[word]); });
  }

 private:
  using Unit =
      Conditional<sizeof(T) == 1, uint8_t, Conditional<sizeof(T) == 2, uint16_t, uint32_t>>;
  static constexpr int kUnits = kBytes / sizeof(Unit);
  static constexpr int kUnitsPerWord = 4 / sizeof(Unit);

  JAX_OPS_DEVICE static int shift(int unit) { return 8 * sizeof(Unit) * (unit % kUnitsPerWord); }

  JAX_OPS_DEVICE static bool covers(uint32_t mask, int unit) {
    return mask & 1u << unit * sizeof(Unit) / sizeof(T);
  }
};

// From global to shared memory. It is there for this thread after `await_packs`.
template <int kBytes = 16>
JAX_OPS_DEVICE void copy_pack(char* shared, const char* global) {
  vendor::has_async_copy() ? vendor::copy_async<kBytes>(shared, global, kBytes)
                           : Pack<float, float, kBytes / 4>::load(global).store(shared);
}

JAX_OPS_DEVICE void await_packs() {
  if (vendor::has_async_copy()) vendor::commit_copies(), vendor::wait_copies<0>();
}

// One element, from its stored type to the arithmetic's and back.
template <class Acc, class T>
JAX_OPS_DEVICE Acc widen(T element) {
  if constexpr (sizeof(T) == 2) {
    return Pack<T, Acc, 2>{{element.bits}}.widen()[0];
  } else {
    return static_cast<Acc>(element);
  }
}

template <class T, class Acc>
JAX_OPS_DEVICE T narrow(Acc value) {
  if constexpr (sizeof(T) == 2) {
    return {static_cast<uint16_t>(Pack<T, Acc, 2>::round({value, 0}).words[0])};
  } else {
    return static_cast<T>(value);
  }
}

}  // namespace jax_ops::gpu
