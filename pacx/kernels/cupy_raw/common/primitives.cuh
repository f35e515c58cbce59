// The instructions that the tuned kernels are built from, as inline PTX. Some need sm_80.
// Each has a stand-in of the same name in tests/cupy_raw/host/primitives.h.
//
// Below, a lane is 4 * g + q, and T is Half, BFloat16 or Tf32.
#pragma once
#include "hardware.cuh"

using Word = unsigned;  // a register: two 16-bit numbers, the first in the low half, or one float

// N values that move in one instruction, and so must lie at a multiple of their size.
template <class T, int N> struct alignas(sizeof(T) * N) Packet {
  T part[N];
  DEVICE T& operator[](int i) { return part[i]; }
  DEVICE const T& operator[](int i) const { return part[i]; }
};

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

#if defined(__CUDACC_RTC__) || !defined(PLANNED)

template <class P> DEVICE P load_shared(const void* from) { return *static_cast<const P*>(from); }
template <class P> DEVICE void store_shared(void* to, const P& value) {
  *static_cast<P*>(to) = value;
}

// A value of 4, 8 or 16 bytes from an array that this launch does not write.
template <class P> DEVICE P load_global(const void* from) {
  P value;
  Word* w = reinterpret_cast<Word*>(&value);
  const auto address = __cvta_generic_to_global(from);
  if constexpr (sizeof(P) == 16) {
    asm volatile("ld.global.nc.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address));
  } else if constexpr (sizeof(P) == 8) {
    asm volatile("ld.global.nc.v2.b32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address));
  } else {
    static_assert(sizeof(P) == 4);
    asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(w[0]) : "l"(address));
  }
  return value;
}

// Left to itself, NVRTC splits some wide stores into words, which writes each sector four times.
template <class P> DEVICE void store_global(void* to, const P& value) {
  const Word* w = reinterpret_cast<const Word*>(&value);
  const auto address = __cvta_generic_to_global(to);
  if constexpr (sizeof(P) == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};"
                 : : "l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  } else if constexpr (sizeof(P) == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1,%2};" : : "l"(address), "r"(w[0]), "r"(w[1]));
  } else if constexpr (sizeof(P) == 4) {
    asm volatile("st.global.b32 [%0], %1;" : : "l"(address), "r"(w[0]));
  } else {
    static_assert(sizeof(P) == 2);
    const unsigned short bits = *reinterpret_cast<const unsigned short*>(&value);
    asm volatile("st.global.b16 [%0], %1;" : : "l"(address), "h"(bits));
  }
}

// The same value, computed here. Left to itself, the compiler takes sums apart and keeps their
// constant parts in registers across a loop, where they could have been immediate offsets.
DEVICE int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE char* pinned(const char* shared) {
  return static_cast<char*>(__cvta_shared_to_generic(unsigned(pinned(shared_address(shared)))));
}

// `data + count * times` in one instruction, for the loads and stores above. ptxas joins these two,
// but would take a mad.wide apart.
template <class T> DEVICE T* advanced(T* data, int count, int times = 1) {
  T* result;
  asm("{.reg .b64 bytes; mul.wide.s32 bytes, %1, %2; add.s64 %0, %3, bytes;}"
      : "=l"(result) : "r"(count), "r"(times * int(sizeof(T))), "l"(data));
  return result;
}

// So that a plain access through such a pointer is no generic one.
template <class T> DEVICE T* in_global(T* data) {
  __builtin_assume(__isGlobal(data));
  return data;
}

#if __CUDA_ARCH__ >= 800

// Starts a copy of 4, 8 or 16 bytes to shared memory. Unless `held`, it reads nothing and writes
// zeros. The bytes are undefined until this thread has waited for the copy's group.
template <int BYTES> DEVICE void copy_async(void* to, const void* from, Word held = 1) {
#define COPY(level)                                                                               \
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0;"                                             \
               " cp.async." level ".shared.global [%0], [%1], %3, p;}"                            \
               : : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(held),       \
                   "n"(BYTES) : "memory")
  if constexpr (BYTES == 16) COPY("cg"); else COPY("ca");
#undef COPY
}

// Makes a group of this thread's copies since the last group, even if there are none.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all of this thread's groups but the PENDING newest. Other threads need a barrier too.
template <int PENDING> DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

#else  // sm_75 has no such copies, so each is made at once

template <int BYTES> DEVICE void copy_async(void* to, const void* from, Word held = 1) {
  using Words = Packet<Word, BYTES / 4>;
  store_shared(to, held ? load_global<Words>(from) : Words{});
}
DEVICE void commit_copies() {}
template <int PENDING> DEVICE void wait_copies() {}

#endif

// Loads 1, 2 or 4 matrices of 8 rows by 16 bytes. Lane 8 * m + r names row r of matrix m.
// Word m is word q of that matrix's row g; or, TRANSPOSED, 16-bit column g of rows 2q and 2q + 1.
template <bool TRANSPOSED = false, int COUNT>
DEVICE void load_matrices(Word (&w)[COUNT], const void* row) {
#define LOAD(form, operands, ...)                                                            \
  if constexpr (TRANSPOSED)                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8." form ".trans.shared.b16 " operands            \
                 : __VA_ARGS__ : "r"(shared_address(row)) : "memory");                       \
  else                                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8." form ".shared.b16 " operands                  \
                 : __VA_ARGS__ : "r"(shared_address(row)) : "memory")
  if constexpr (COUNT == 4) {
    LOAD("x4", "{%0,%1,%2,%3}, [%4];", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
  } else if constexpr (COUNT == 2) {
    LOAD("x2", "{%0,%1}, [%2];", "=r"(w[0]), "=r"(w[1]));
  } else {
    static_assert(COUNT == 1);
    LOAD("x1", "{%0}, [%1];", "=r"(w[0]));
  }
#undef LOAD
}

template <class T> DEVICE void mma(float (&c)[4], const Word (&a)[2], Word b);

// c += a b, for 16 rows and 8 columns, summed along two vectors of 16 bytes (16 halves, 8 Tf32).
//   a[i]    row g + 8 * (i % 2), word q of vector i / 2
//   b0, b1  column g, word q of vectors 0 and 1
//   c[i]    row g + 8 * (i / 2), column 2q + i % 2
template <class T> DEVICE void mma(float (&c)[4], const Word (&a)[4], Word b0, Word b1) {
#define MMA(shape, type)                                                    \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32"        \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"              \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (SAME<T, BFloat16>) MMA("m16n8k16", "bf16");
  else if constexpr (SAME<T, Tf32>) MMA("m16n8k8", "tf32");
#if __CUDA_ARCH__ >= 800
  else MMA("m16n8k16", "f16");
#else  // sm_75 has only the shorter form
  else mma<T>(c, {a[0], a[1]}, b0), mma<T>(c, {a[2], a[3]}, b1);
#endif
#undef MMA
}

// The same along one vector, of a 16-bit type.
template <class T> DEVICE void mma(float (&c)[4], const Word (&a)[2], Word b) {
#define MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32" \
      " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"                \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (SAME<T, Half>) MMA("m16n8k8", "f16");
  else MMA("m16n8k8", "bf16");
#undef MMA
}

// Two floats, rounded to the nearest of a 16-bit type.
template <class T> DEVICE Word pack_pair(float low, float high) {
  Word pair;
#if __CUDA_ARCH__ < 800
  T halves[2];
  narrow(low, halves[0]), narrow(high, halves[1]);
  pair = halves[0].bits | Word(halves[1].bits) << 16;
#else
  if constexpr (SAME<T, Half>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

// To the nearest Tf32. From sm_90 on, that is one instruction if ties go to the even one.
DEVICE Word round_to_tf32(float value) {
  Tf32 result;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(result.bits) : "f"(value));
#else
  narrow(value, result);
#endif
  return result.bits;
}

// a * b + c on each half, rounded once.
template <class T> DEVICE Word fma_pairs(Word a, Word b, Word c) {
  Word pair;
  if constexpr (SAME<T, Half>)
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// One half of a pair, in both halves. As an operand of fma_pairs it costs no instruction.
DEVICE Word repeat_half(Word pair, int half) {
  Word both;
  if (half) asm("{.reg .b16 l, h; mov.b32 {l,h}, %1; mov.b32 %0, {h,h};}" : "=r"(both) : "r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l,h}, %1; mov.b32 %0, {l,l};}" : "=r"(both) : "r"(pair));
  return both;
}

// One instruction each, right to about 2^-22. Subnormal numbers count as zero.
DEVICE float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}
DEVICE float fast_log2(float value) {
  float log;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log) : "f"(value));
  return log;
}
DEVICE float fast_reciprocal(float value) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

#endif  // __CUDACC_RTC__

struct FastMath {
  static DEVICE float log2(float value) { return fast_log2(value); }
  static DEVICE float exp2(float exponent) { return fast_exp2(exponent); }
  static DEVICE float divide(float a, float b) { return a * fast_reciprocal(b); }
};

// Adding minus zero changes no product, and sm_80 has no plain product of BFloat16.
template <class T> DEVICE Word multiply_pairs(Word a, Word b) {
  return fma_pairs<T>(a, b, 0x80008000u);
}

template <class T> DEVICE float widen_half(Word pair, int half) {
  if constexpr (SAME<T, BFloat16>) return __uint_as_float(half ? pair & 0xffff0000u : pair << 16);
  else return widen(T{static_cast<unsigned short>(half ? pair >> 16 : pair)});
}

// The same half of two pairs, as a pair.
DEVICE Word gather_halves(Word low, Word high, int half) {
  return __byte_perm(low, high, half ? 0x7632 : 0x5410);
}

// The whole warp must call this.
template <class T> DEVICE T shuffle_xor(T value, int bits) {
  return __shfl_xor_sync(~0u, value, bits);
}
