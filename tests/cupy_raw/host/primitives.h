// Stand-ins for the PTX of primitives.cuh, which says what each does.
//
// Every access to memory is made here, where the sanitizers see it. threads.cpp only passes values
// between lanes.
#pragma once

inline void check_aligned(const void* address, unsigned long bytes) {
  if (reinterpret_cast<unsigned long>(address) % bytes) host::fail("a misaligned access");
}

template <class P> P load_global(const void* from) {
  P value;
  check_aligned(from, sizeof(P));
  __builtin_memcpy(&value, from, sizeof(P));
  return value;
}
template <class P> void store_global(void* to, const P& value) {
  check_aligned(to, sizeof(P));
  __builtin_memcpy(to, &value, sizeof(P));
}
template <class P> P load_shared(const void* from) {
  return host::is_shared(from, sizeof(P)) ? load_global<P>(from) : P{};
}
template <class P> void store_shared(void* to, const P& value) {
  if (host::is_shared(to, sizeof(P))) store_global(to, value);
}

inline int pinned(int value) { return value; }
inline char* pinned(const char* shared) { return const_cast<char*>(shared); }
template <class T> T* advanced(T* data, int count, int times = 1) {
  return data + 1l * count * times;
}
template <class T> T* in_global(T* data) { return data; }

// The cells become NaN at once, and get their values only at the wait.
template <int BYTES> void copy_async(void* to, const void* from, unsigned held = 1) {
  struct Cells { unsigned words[BYTES / 4]; } poison;
  for (unsigned& word : poison.words) word = ~0u;
  store_shared(to, poison);
  const Cells values = held ? load_global<Cells>(from) : Cells{};
  host::start_copy(to, values.words, BYTES / 4);
}

inline void commit_copies() { host::commit_copies(); }

template <int PENDING> void wait_copies() {
  unsigned words[4];
  for (int count; void* to = host::finish_copy(PENDING, words, &count);)
    for (int i = 0; i < count; ++i) store_shared(static_cast<unsigned*>(to) + i, words[i]);
}

template <bool TRANSPOSED = false, int COUNT>
void load_matrices(unsigned (&w)[COUNT], const void* row) {
  struct Row { unsigned words[4]; };
  const Row mine = int(threadIdx.x % 32) < 8 * COUNT ? load_shared<Row>(row) : Row{};
  host::deal_matrices(w, COUNT, mine.words, TRANSPOSED);
}

template <class T> void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned b[] = {b0, b1};
  host::multiply_fragments(c, a, b, 2, FORMAT<T>);
}
template <class T> void mma(float (&c)[4], const unsigned (&a)[2], unsigned b) {
  static_assert(FORMAT<T> != host::TF32);
  host::multiply_fragments(c, a, &b, 1, FORMAT<T>);
}

template <class T> unsigned pack_pair(float low, float high) {
  return host::round_to(FORMAT<T>, low) | host::round_to(FORMAT<T>, high) << 16;
}
inline unsigned round_to_tf32(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
}
template <class T> unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  return host::fma_pairs(FORMAT<T>, a, b, c);
}
inline unsigned repeat_half(unsigned pair, int half) {
  return (half ? pair >> 16 : pair & 0xffff) * 0x10001;
}

inline float flushed(float value) { return __builtin_fabsf(value) < 0x1p-126f ? value * 0 : value; }
inline float fast_exp2(float exponent) { return flushed(exp2f(exponent)); }
inline float fast_log2(float value) { return log2f(flushed(value)); }
inline float fast_reciprocal(float value) { return flushed(1 / flushed(value)); }
