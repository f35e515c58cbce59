// Pooling of a few channels under a guide:  y[n,c,q] = mean[c] of guided_means.cuh
//
// The block that owns q writes it and, in a head's first group of channels, any output mask.
#include "guided_means.cuh"

RESIDENT_KERNEL(RESIDENT) pool_few_channels(Frame frame, Sources sources, Image<Stored> y,
                                            Image<bool> output_mask) {
  const Tile tile(frame);
  const Metric metric(sources.guide, tile.head);
  const Patch patch(tile, [&](const Part& part) { stage_sources(sources, tile, part); });
  const Channels<Stored, CHANNELS> result(y, tile, tile.first_channel);
  patch.for_each_column([&](const Column& column) {
    const Means means(sources, metric, patch, column);
    if constexpr (BY_CHANNEL) patch.store_by_channel(y, means.mean);
    else result.store(column, means.mean, tile.repeated);
    if (!output_mask.data || tile.group > 0) return;
    const Channels<bool, 1> defined(output_mask, tile, 0);
    EACH_OWN(j) if (j < column.count) *defined.at(0, column, j) = means.gain[j] != 0;
  });
}
