// What backward needs of each output, for one group of channels. With the gain and the shift of
// guided_means.cuh, the thread that owns q writes these as channels of `shares`:
//
//     share[c] = grad_y[n,c,q] * gain
//     level = sum(c) share[c] * y[n,c,q] if NORMALIZE, else 0
//     the gain and the least distance, if SHARES has room for them
#include "guided_means.cuh"

#ifndef PLANNED
constexpr int SHARES = 4;  // CHANNELS + 1, or CHANNELS + 3
#endif

RESIDENT_KERNEL(RESIDENT) pool_few_channels_shares(
    Frame frame, Sources sources, Image<const Stored> grad_y, Image<float> shares) {
  const Tile tile(frame);
  const Metric metric(sources.guide, tile.head);
  const Patch patch(tile, [&](const Part& part) { stage_sources(sources, tile, part); });
  const Channels<const Stored, CHANNELS> incoming(grad_y, tile, tile.first_channel);
  const Channels<float, SHARES> result(shares, tile, (tile.head * GROUPS + tile.group) * SHARES);
  patch.for_each_column([&](const Column& column) {
    Loaded<Stored> grads[CHANNELS][OWN];
    incoming.fetch(column, grads);
    const Means means(sources, metric, patch, column);
    float values[CHANNELS + 3][OWN] = {};
    EACH_OWN(j) {
      float& level = values[CHANNELS][j];
      EACH_CHANNEL(c) {
        values[c][j] = widen(grads[c][j].get()) * means.gain[j];
        if (NORMALIZE && c >= tile.repeated) level = fmaf(values[c][j], means.mean[c][j], level);
      }
      values[CHANNELS + 1][j] = means.gain[j], values[CHANNELS + 2][j] = means.least[j];
    }
    result.store(column, values);
  });
}
