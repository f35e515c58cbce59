// A block's matrix product, HEIGHT rows by one column for each thread, summed DEPTH at a time:
//
//     sums[m][j] += sum(k) rows[m][k] * columns[j][k]
//
// Both factors pass through shared memory. A warp owns the 32 columns of its own threads. Lines
// are an odd number of 16-byte vectors apart, so that eight in a row fall in different banks.
#pragma once
#include "../common/common.cuh"

#ifndef PLANNED
constexpr int HEIGHT = 32, DEPTH = 32;
constexpr int WARP_BYTES = 2560;  // of shared memory, for one warp's columns or its sums
#endif

// Bounds on arrays in registers. Loops over them unroll, and what they leave unused vanishes.
constexpr int MAX_HEIGHT = 128;
constexpr int MAX_DEPTH = 32;

using Factors = Vector<Operand>;  // what one load moves
constexpr int PIECE = 16;             // rows that leave the registers at a time
constexpr int PIECE_LINE = WARP + 4;  // and how far apart they then lie
#define VECTORS (DEPTH / Factors::LENGTH)
#define LINE ((VECTORS | 1) * Factors::LENGTH)

template <class T = Operand> DEVICE T* row_tile() { return reinterpret_cast<T*>(shared_memory()); }
DEVICE char* warp_memory() {
  return shared_memory() + HEIGHT * LINE * int(sizeof(Operand)) + warp() * WARP_BYTES;
}
template <class T = Operand> DEVICE T* column_tile() { return reinterpret_cast<T*>(warp_memory()); }
template <class T> DEVICE Vector<T>& vector_at(T* tile, int line, int v) {
  return reinterpret_cast<Vector<T>*>(tile + line * LINE)[v];
}

// On tensor cores.
template <class T> struct Sums {
  SumFragment sums[MAX_HEIGHT / 16][2];

  DEVICE void clear() {
    UNROLL for (int i = 0; i < HEIGHT / 16; ++i) sums[i][0] = sums[i][1] = SumFragment{};
  }

  DEVICE void multiply(int) {
    __syncwarp();  // the warp acts as one, and its threads may have parted over their loads
    UNROLL for (int k = 0; k < DEPTH; k += 2 * Factors::LENGTH) {
      ColumnFragment<T> columns[2];
      UNROLL for (int j = 0; j < 2; ++j)
        load_fragment(columns[j], column_tile<T>() + 16 * j * LINE + k, LINE);
      UNROLL for (int i = 0; i < HEIGHT / 16; ++i) {
        RowFragment<T> rows;
        load_fragment(rows, row_tile<T>() + 16 * i * LINE + k, LINE);
        UNROLL for (int j = 0; j < 2; ++j) multiply_add(sums[i][j], rows, columns[j]);
      }
    }
  }

  DEVICE void store_piece(int piece, float* lines) const {
    UNROLL for (int j = 0; j < 2; ++j) store_fragment(lines + 16 * j, sums[piece][j], PIECE_LINE);
  }
};

// On ordinary cores: a thread has every eighth row of every fourth column of its warp.
template <class T> struct RegisterSums {
  T sums[MAX_HEIGHT / 8][8];

  DEVICE void clear() {
    UNROLL for (int i = 0; i < HEIGHT / 8; ++i)
      UNROLL for (int j = 0; j < 8; ++j) sums[i][j] = 0;
  }

  DEVICE void multiply(int width) {
    ROLLED for (int v = 0; v < VECTORS; ++v) {
      Vector<T> columns[8];
      UNROLL for (int j = 0; 4 * j < width; ++j)
        columns[j] = vector_at(column_tile<T>(), 4 * j + lane() % 4, v);
      UNROLL for (int i = 0; i < HEIGHT / 8; ++i) {
        const Vector<T> row = vector_at(row_tile<T>(), 8 * i + lane() / 4, v);
        UNROLL for (int k = 0; k < Factors::LENGTH; ++k)
          UNROLL for (int j = 0; 4 * j < width; ++j) sums[i][j] += row.part[k] * columns[j].part[k];
      }
    }
  }

  DEVICE void store_piece(int piece, T* lines) const {
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int j = 0; j < 8; ++j)
        if (2 * piece + i < HEIGHT / 8)
          lines[(8 * i + lane() / 4) * PIECE_LINE + 4 * j + lane() % 4] = sums[2 * piece + i][j];
  }
};

template <> struct Sums<float> : RegisterSums<float> {};
template <> struct Sums<double> : RegisterSums<double> {};

struct Product : Sums<Operand> {
  // Sums `steps` pairs of tiles. fetch(step) reads global memory into registers, and commit()
  // moves those to the tiles, so that each step's loads fly while the one before is multiplied.
  // Only the first `width` columns of each warp are wanted.
  template <class Fetch, class Commit, class Done>
  DEVICE void run(Index steps, Fetch fetch, Commit commit, Done done, int width = WARP) {
    clear();
    ROLLED for (Index step = -1; step < steps; ++step) {
      if (step >= 0) {
        __syncthreads();  // the last tiles have been read
        commit();
        __syncthreads();  // these have been written
      }
      if (step + 1 < steps) fetch(step + 1);
      if (step >= 0) multiply(width), done(step);
    }
  }

  // Calls f(m, values) with PIECE rows at a time of this thread's column, from row m on. It
  // overwrites the warp's columns.
  template <class F> DEVICE void drain(F f) const {
    Real* lines = reinterpret_cast<Real*>(warp_memory());
    UNROLL for (int m = 0; m < HEIGHT; m += PIECE) {
      __syncwarp();
      store_piece(m / PIECE, lines);
      __syncwarp();
      Real values[PIECE];
      UNROLL for (int i = 0; i < PIECE; ++i)
        values[i] = m + i < HEIGHT ? lines[i * PIECE_LINE + lane()] : 0;
      f(m, values);
    }
  }
};
