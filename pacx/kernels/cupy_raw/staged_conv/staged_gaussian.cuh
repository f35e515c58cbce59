// A Gaussian K made inside the convolution, from patches of the guide that are shaped like x's:
//
//     K[t,q] = exp(-sum(c) ((neighbours[c,i(q,t)] - guide[c,q]) / sigma[c])^2 / 2)
//
// There is no stride, and UP is 1 or 2 along both axes. If NORMALIZE, K is divided by its sum. The
// operator is then ordinary, so that the middle tap weighs 1, and the sum needs no shift. Unlike
// adapt_tiled's, the guide's patches pass through x's buffers, and need no memory of their own.
#pragma once
#include "../common/gaussian.cuh"
#include "tap_tile.cuh"

#ifndef PLANNED
constexpr int GUIDES = 16;     // the guide's channels, or 0 if K is read from memory
constexpr int GUIDE_ACCESS = 0;  // see patch.cuh
constexpr bool NORMALIZE = false;
constexpr bool SCALED = false;  // each difference is divided by sigma; else only their sum
#endif

struct StagedGuide {
  Volume<const float> neighbours;  // what a tap sees, by the input that it reads
  Volume<const float> centers;     // by output; only a transposed operator needs it
  Parameter sigma;
};

using GuideVector = Packet<float, 4>;
constexpr int GUIDE_ROWS = BLOCK_ROWS + drop_of(WINDOW.y - 1);  // of a patch, for all phases

// One vector of the guide at the outputs of a thread's own sites.
struct Centers {
  GuideVector vectors[UP.x][UP.x][OWN_ROWS];

  template <class P> DEVICE void read(const char* own) {
    const char* middle = own + WINDOW.y / 2 * P::ROW + WINDOW.x / 2 * COLUMN_RUN * PIXEL_BYTES;
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      vectors[0][0][r] = load_shared<GuideVector>(middle + r * P::ROW);
  }

  // Transposed, no two threads share a center, so each comes straight from global memory.
  DEVICE void fetch(const Picture<const float>& guide, const Block& block, int first) {
    const Pixel site = block.site(own_row(), own_column());
    const float* data = advanced(guide.data + block.item * guide.item, first * int(guide.channel));
    UNROLL for (int y = 0; y < UP.x * OWN_ROWS; ++y)
      UNROLL for (int x = 0; x < UP.x; ++x) {
        const int row = min(UP.x * site.y + y, int(guide.rows) - 1);
        const int column = min(UP.x * site.x + x, int(guide.columns) - 1);
        const float* from = advanced(data, row * int(guide.row) + column * int(guide.column));
        GuideVector& vector = vectors[y % UP.x][x][y / UP.x];
        if constexpr (GUIDE_ACCESS == PIXEL_BYTES) vector = load_global<GuideVector>(from);
        else UNROLL for (int c = 0; c < 4; ++c) {
          const bool exists = GUIDES % 4 == 0 || first + c < GUIDES;
          vector[c] = exists ? load_global<float>(advanced(from, guide.channel, c)) : 0;
        }
      }
  }
};

struct StagedGaussian {
  const StagedGuide& guide;
  const Block& block;
  float k[WINDOW.y][WINDOW.x][OWN_ROWS] = {};  // the squared distances, until `finish`
  Centers ahead;

  DEVICE StagedGaussian(const StagedGuide& guide, const Block& block) : guide(guide), block(block) {
    if (UP.x > 1) ahead.fetch(guide.centers, block, 0);
  }

  // Adds one vector of a patch P, which has COUNT channels from `first`.
  template <class P, int COUNT> DEVICE void add(const char* vector, int first) {
    const char* own = pinned(vector + P::offset(own_row(), own_column()));
    float scale[COUNT] = {};
    if (SCALED) UNROLL for (int c = 0; c < COUNT; ++c)
      scale[c] = fast_reciprocal(guide.sigma[min(first + c, GUIDES - 1)]);
    Centers centers;
    if constexpr (UP.x == 1) {
      centers.read<P>(own);
    } else {
      centers = ahead;
      if (first + 4 < GUIDES) ahead.fetch(guide.centers, block, first + 4);
    }
    UNROLL for (int shift = 0; shift < SHIFTS; ++shift)
      UNROLL for (int row = 0; row < OWN_ROWS + drop_of(WINDOW.y - 1); ++row) {
        const auto neighbour =
            load_shared<GuideVector>(own + row * P::ROW + shift * COLUMN_RUN * PIXEL_BYTES);
        UNROLL for (int u = 0; u < WINDOW.y; ++u)
          UNROLL for (int phase = 0; phase < UP.x; ++phase) {
            const int r = row - drop_of(u), t = first_tap_at(shift) + UP.x - 1 - phase;
            if (!below(r, OWN_ROWS) || !below(t, WINDOW.x)) continue;
            UNROLL for (int c = 0; c < COUNT; ++c) {
              const float e = neighbour[c] - centers.vectors[row_phase(u)][phase][r][c];
              k[u][t][r] = add_difference<SCALED>(k[u][t][r], e, scale[c]);
            }
          }
      }
  }

  DEVICE void finish(const TapTile<Stored>& own) {
    const float exponent = rate_of_sum<SCALED>(fast_reciprocal(guide.sigma[0]));
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      const Pixel site = block.site(own_row() + r, own_column());
      float total = 0;
      UNROLL for (int u = 0; u < WINDOW.y; ++u)
        UNROLL for (int t = 0; t < WINDOW.x; ++t) {
          // An absent tap meets an x of zero. Its K can stay, if any NaN in it would be in the
          // middle tap too.
          const bool counts =
              (!NORMALIZE && UP.x == 1) || BORDER != ABSENT ||
              guide.neighbours.holds({site.y + row_reach(u), site.x + column_reach(t)});
          const float weight = fast_exp2(k[u][t][r] * exponent);
          total += k[u][t][r] = counts ? weight : 0;
        }
      const float gain = fast_reciprocal(total);
      if (NORMALIZE)
        UNROLL for (int t = 0; t < TAP_COUNT; ++t) k[t / WINDOW.x][t % WINDOW.x][r] *= gain;
    }
    UNROLL for (int t = 0; t < TAP_COUNT; ++t)
      own.set(t, 0, Column<Stored, OWN_ROWS>::of(k[t / WINDOW.x][t % WINDOW.x]));
  }
};
