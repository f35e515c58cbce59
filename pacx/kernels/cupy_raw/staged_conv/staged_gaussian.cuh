// A Gaussian K made inside the convolution, from patches of the guide that are shaped like x's:
//
//     K[t,q] = exp(-sum(c) ((neighbours[c,i(q,t)] - guide[c,q]) / sigma[c])^2 / 2)
//
// There is no stride, and UP is 1 or 2 along both axes. If NORMALIZE, K is divided by its sum. The
// operator is then ordinary, so that the middle tap weighs 1, and the sum needs no shift. Unlike
// adapt_tiled's, the guide's patches pass through x's buffers, and need no memory of their own.
#pragma once
#include "plain_guide.cuh"
#include "tap_tile.cuh"

#ifndef PLANNED
constexpr bool NORMALIZE = false;
#endif

constexpr int GUIDE_ROWS = BLOCK_ROWS + drop_of(WINDOW.y - 1);  // of a patch, for all phases

// One vector of the guide at the outputs of a thread's own sites.
struct Centers {
  GuideVector vectors[UP.x][UP.x][OWN_ROWS];

  template <class P> DEVICE void read(const char* own) {
    const char* middle = own + MIDDLE.y * P::ROW + MIDDLE.x * COLUMN_RUN * PIXEL_BYTES;
    UNROLL for (int r = 0; r < OWN_ROWS; ++r)
      vectors[0][0][r] = load_shared<GuideVector>(middle + r * P::ROW);
  }

  // Transposed, no two threads share a center, so each comes straight from global memory.
  DEVICE void fetch(const PlainGuide& guide, const Block& block, int first) {
    const Pixel site = block.site(own_row(), own_column());
    UNROLL for (int y = 0; y < UP.x * OWN_ROWS; ++y)
      UNROLL for (int x = 0; x < UP.x; ++x)
        vectors[y % UP.x][x][y / UP.x] =
            guide.load(block.item, first, {0, UP.x * site.y + y, UP.x * site.x + x});
  }
};

struct StagedGaussian {
  const PlainGuide& guide;
  const Block& block;
  float k[WINDOW.y][WINDOW.x][OWN_ROWS] = {};  // the squared distances, until `finish`
  Centers ahead;

  DEVICE StagedGaussian(const PlainGuide& guide, const Block& block) : guide(guide), block(block) {
    if (UP.x > 1) ahead.fetch(guide, block, 0);
  }

  // Adds one vector of a patch P, which has COUNT channels from `first`.
  template <class P, int COUNT> DEVICE void add(const char* vector, int first) {
    const char* own = pinned(vector + P::offset(own_row(), own_column()));
    float scale[COUNT] = {};
    if (SCALED) UNROLL for (int c = 0; c < COUNT; ++c) scale[c] = guide.inverse_sigma(first + c);
    Centers centers;
    if constexpr (UP.x == 1) {
      centers.read<P>(own);
    } else {
      centers = ahead;
      if (first + 4 < GUIDES) ahead.fetch(guide, block, first + 4);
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
    const float exponent = rate_of_sum<SCALED>(guide.inverse_sigma(0));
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
