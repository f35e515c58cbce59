// K[n,h,t,j] of every site j: see guide_tile.cuh and output_taps.cuh. The thread that owns a site
// writes its taps, which are zero where they do not count and in the columns that pad a row.
#include "guide_tile.cuh"

#ifndef PLANNED
constexpr int THREAD_SITES = 4;
constexpr int SHARED_BYTES = 23680;
#endif

RESIDENT_KERNEL(2) adapt_tiled(Tiles tiles, TiledGuide guide, Taps<Result> kernel) {
  using Tile = GuideTile<THREAD_SITES>;
  static_assert(Tile::BYTES == SHARED_BYTES);
  const TilePlace place(tiles, Tile::SITE_ROWS);
  const Index head = place.share;
  float k[THREAD_SITES][TAP_COUNT];
  Tile::of(guide, place, head).adapt(shared_memory(), k, head == 0);

  UNROLL for (int i = 0; i < THREAD_SITES; ++i) {
    const Pixel site = place.pixel(strip() * THREAD_SITES + i, own_column());
    if (!kernel.holds(site)) continue;
    UNROLL for (int t = 0; t < TAP_COUNT; ++t)
      narrow(k[i][t], listed<PRIVATE_STACKS>(kernel, place.item, head, tap_of(t), site));
  }
}
