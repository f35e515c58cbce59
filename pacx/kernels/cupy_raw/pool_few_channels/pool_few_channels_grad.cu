// All of backward in one gather. Inputs i and j weigh each other by the same A, and one that is no
// output's center has no share. So the thread that owns i takes each pair both ways. With t the tap
// by which output i reads input j, and the shares and levels of pool_few_channels_shares:
//
//     pull(i,j) = M[j] * (w[t] * sum(c) share[c,i] * x[c,j] - level[i])
//     slope = -2 * dA/dD * (pull(i,j) + pull(j,i))
//     grad_x[c,i] = sum(j) A * M[i] * w[opposite t] * share[c,j]
//     grad_guide[g,i] = sum(j) slope * e[g] / sigma[g]^2
//
// The parameters' gradients are sums over pairs too, halved since j counts the pair again. Each
// group of channels writes its own term of the guide's gradient, and the plan adds those up.
//
// A transposed operator's inputs and outputs are different pixels, so it takes a launch for each
// way. AS_INPUT alone, the positions of an input's site share out its outputs by phase, and each
// writes a term for sum_sites.
#include "guided_taps.cuh"

#ifndef PLANNED
constexpr bool GRAD_X = true;  // this and the next three say which gradients are wanted
constexpr bool GRAD_GUIDE = true;
constexpr bool GRAD_PARAMETERS = false;
constexpr bool GRAD_WEIGHT = false;
// The channels of `shares` for one group. With only CHANNELS, it is grad_y. Operand is its type.
constexpr int SHARES = 4;
constexpr bool AS_OUTPUT = true, AS_INPUT = true;  // the ways in which an own pixel counts
#endif

// For an ordinary Gaussian with no mask or w, the two ways of a pair are one sum. Else each is
// taken by itself, and needs the output's gain and least distance.
constexpr bool EACH_WAY = SHARES == CHANNELS + 3;
constexpr bool SLOPES = GRAD_GUIDE || GRAD_PARAMETERS;
constexpr int VISITS = AS_OUTPUT + AS_INPUT;  // of each pair
enum { SHARE = GUIDE_CHANNELS, LEVEL = SHARE + CHANNELS, GAIN, LEAST };
enum { X = SHARE + SHARES, M = X + CHANNELS };
constexpr int PLANES = !EACH_WAY && !SLOPES ? LEVEL : M + (SHARES > CHANNELS);

// The sums of one column, from the planes at its own pixels and at their taps.
struct Gather {
  const Metric& metric;
  const float* weight;
  float own[M + 1][OWN] = {};
  float grad_x[CHANNELS][OWN] = {}, grad_guide[GUIDE_CHANNELS][OWN] = {};
  // Of slope * e^2 / sigma, which has the guide's unit only once, and of slope * offset^2.
  float by_sigma[GUIDE_CHANNELS][OWN] = {}, by_spatial_sigma[3][OWN] = {};
  float by_parameter[2] = {};  // of an InversePower

  // With one way only, the own pixels' planes come from memory: these channels, from plane `first`.
  // All positions of a site read its input.
  template <class T, int N>
  DEVICE void fetch(const Column& column, const Channels<const T, N>& channels, int first) {
    const Point top = per_axis([&](int a) { return column.top[a] / DILATION[a]; });
    EACH_OWN(j) UNROLL for (int c = 0; c < N; ++c)
      if (j < column.count) own[first + c][j] = widen(*channels.at(c, top, j * UP.y));
  }

  DEVICE void fetch_input(const Column& column, const Sources& sources, const Tile& tile) {
    EACH_OWN(j) own[M][j] = j < column.count;
    if (MASKED) fetch(column, Channels<const float, 1>(sources.guide.mask, tile, 0), M);
    fetch(column, sources.x_of<CHANNELS>(tile, 0), X);
  }

  DEVICE void add_as_one(const Tap<PLANES>& tap) {
    const int j = tap.own;
    const float a = metric.unshifted(tap);
    EACH_CHANNEL(c) grad_x[c][j] = fmaf(a, tap.planes[SHARE + c], grad_x[c][j]);
    if constexpr (SLOPES) {
      float pulls = 0;
      if constexpr (NORMALIZE) pulls = fmaf(-own[LEVEL][j], tap.planes[M], -tap.planes[LEVEL]);
      EACH_CHANNEL(c) {
        pulls = fmaf(tap.planes[SHARE + c], own[X + c][j], pulls);
        pulls = fmaf(own[SHARE + c][j], tap.planes[X + c], pulls);
      }
      add_slope(tap, pulls * a);
    }
  }

  // One way of a pair. All three are zero unless the tap counts.
  struct Way {
    float affinity, pull, by_weight;  // A * M, pull(i,j) times A if EXPONENTIAL, and w's gradient
  };

  DEVICE Way way(const Tap<PLANES>& tap, const float* output, const float* input, float w) const {
    const float a = SHIFTED ? gaussian<FastMath>(metric.distance(tap) - output[LEAST])
                            : metric.unshifted(tap);
    float match = 0;
    EACH_CHANNEL(c) match = fmaf(output[SHARE + c], input[X + c], match);
    // Two comparisons would be kept for other taps, in more predicates than a thread has.
    const bool counts = fminf(input[M], fabsf(output[GAIN])) != 0;
    const float affinity = !counts ? 0 : MASKED ? a * input[M] : a;
    float factor = EXPONENTIAL ? affinity : counts ? input[M] : 0;
    if (SHIFTED && has_all_weight(affinity * output[GAIN])) factor = 0;
    const float pull = factor * if_weighted(factor, fmaf(w, match, -output[LEVEL]));
    return {affinity, pull, affinity * if_weighted(affinity, match)};
  }

  // Returns the own output's term of w's gradient.
  DEVICE float add_each_way(const Tap<PLANES>& tap) {
    const int j = tap.own, t = flatten(tap.place, WINDOW);
    const float w = WEIGHTED ? weight[t] : 1;
    const float opposite_w = WEIGHTED ? weight[WINDOW.volume() - 1 - t] : 1;
    float pixel[PLANES];
    UNROLL for (int p = 0; p < PLANES; ++p) pixel[p] = own[p][j];
    const Way out = AS_OUTPUT ? way(tap, pixel, tap.planes, w) : Way{};
    const Way in = AS_INPUT ? way(tap, tap.planes, pixel, opposite_w) : Way{};
    if (AS_INPUT) EACH_CHANNEL(c)
      grad_x[c][j] = fmaf(in.affinity * opposite_w, tap.planes[SHARE + c], grad_x[c][j]);
    float slope = out.pull + in.pull;
    if (!EXPONENTIAL) {
      const Weight a = metric.weight(tap);
      UNROLL for (int i = 0; i < 2; ++i)
        by_parameter[i] = fmaf(slope, if_weighted(slope, a.by_parameter[i]), by_parameter[i]);
      slope *= -2 * if_weighted(slope, a.by_distance);
    }
    add_slope(tap, slope);
    return out.by_weight;
  }

  DEVICE void add_slope(const Tap<PLANES>& tap, float slope) {
    const int j = tap.own;
    EACH_GUIDE_CHANNEL(g) {
      const float e = EACH_WAY ? if_weighted(slope, tap.e[g]) : tap.e[g];
      grad_guide[g][j] = fmaf(slope, e, grad_guide[g][j]);
      by_sigma[g][j] = fmaf(slope * e * metric.inverse_sigma[g], e, by_sigma[g][j]);
    }
    for_each_spatial_axis([&](int a) {
      by_spatial_sigma[a][j] = fmaf(slope, tap.offset(a) * tap.offset(a), by_spatial_sigma[a][j]);
    });
  }
};

RESIDENT_KERNEL(RESIDENT)
pool_few_channels_grad(Frame frame, Sources sources, Image<const Operand> shares,
                       Image<Result> grad_x, Image<float> grad_guide, Field grad_guide_size,
                       ParameterGradients grad_parameters, Partials grad_weight) {
  const Tile tile(frame);
  const Index first_guide = tile.head * GUIDE_CHANNELS;
  const Index first_share =
      SHARES == CHANNELS ? tile.first_channel : (tile.head * GROUPS + tile.group) * SHARES;
  const Channels<const Operand, SHARES> own_shares(shares, tile, first_share);
  const auto stage = [&](const Segment<>& segment) {
    constexpr bool HAS_INPUTS = AS_OUTPUT && PLANES > X;
    const auto guides = segment.fetch(sources.guide_of(tile));
    const auto terms = segment.fetch(own_shares, AS_INPUT);
    const auto inputs = segment.fetch(sources.x_of<CHANNELS>(tile, 0), HAS_INPUTS);
    EACH_GUIDE_CHANNEL(g) segment.put(g, [&](int s) { return guides(s, g); });
    if (AS_INPUT) UNROLL for (int p = SHARE; p < min(int(X), PLANES); ++p)
      segment.put(p, [&](int s) { return terms(s, p - SHARE); });
    if constexpr (HAS_INPUTS) {
      if (PLANES > M) segment.put(M, sources.fetch_mask(tile, segment));
      EACH_CHANNEL(c)
        segment.put(X + c, [&](int s) { return c < tile.repeated ? 0 : inputs(s, c); });
    }
  };
  const Patch patch(tile, [&](const Part& part) { for_each_segment(tile, part, stage); });
  Metric metric(sources.guide, tile.head);
  float by_sigma[GUIDE_CHANNELS] = {};
  grad_guide.data += tile.group * grad_guide_size;

  patch.for_each_column([&](const Column& column) {
    Gather sums = {metric, sources.weight};
    if (VISITS == 1) {
      const Channels<const float, GUIDE_CHANNELS> guide(sources.guide.centers, tile, first_guide);
      sums.fetch(column, guide, 0);
      if (AS_OUTPUT) sums.fetch(column, own_shares, SHARE);
      else sums.fetch_input(column, sources, tile);
    }
    float by_weight[2 * OWN - 1];  // for the taps of one step
    const auto add = [&](const Tap<PLANES>& tap) {
      if constexpr (EACH_WAY) {
        float& total = by_weight[tap.pixel - tap.own + OWN - 1];
        total = (min(tap.pixel, tap.own) == 0 ? 0 : total) + sums.add_each_way(tap);
        if (GRAD_WEIGHT && max(tap.pixel, tap.own) == OWN - 1)
          grad_weight.put(blockIdx.x, flatten(tap.place, WINDOW), total, true);
      } else {
        sums.add_as_one(tap);
      }
    };
    // A whole warp adds up w's gradient, so then no lane may skip its column.
    const Column visited = {column.top, GRAD_WEIGHT ? OWN : column.count, column.staged};
    patch.for_each_part(visited, [&](const Part& part) {
      if (VISITS == 2 && part.is_first) load_middle<PLANES>(column, sums.own);
      for_each_tap<PLANES, EACH_WAY>(column, part, sums.own, add);  // unrolled, it compiles slowly
    });

    EACH_OWN(j) if (GRAD_PARAMETERS && j < column.count) {
      EACH_GUIDE_CHANNEL(g) by_sigma[g] += sums.by_sigma[g][j] / VISITS;
      for_each_spatial_axis([&](int a) {
        metric.spread[a] -= sums.by_spatial_sigma[a][j] / (2 * VISITS);
      });
    }
    UNROLL for (int i = 0; i < 2; ++i) metric.by_parameter[i] += sums.by_parameter[i] / VISITS;
    EACH_CHANNEL(c) EACH_OWN(j) if (MASKED && sums.own[M][j] == 0) sums.grad_x[c][j] = 0;
    EACH_GUIDE_CHANNEL(g) EACH_OWN(j)
      sums.grad_guide[g][j] =
          sums.grad_guide[g][j] * metric.inverse_sigma[g] * metric.inverse_sigma[g];
    const Channels<Result, CHANNELS> own_x(grad_x, tile, tile.first_channel);
    const Channels<float, GUIDE_CHANNELS> own_guide(grad_guide, tile, first_guide);
    if (GRAD_X) own_x.store(column, sums.grad_x, tile.repeated);
    if (GRAD_GUIDE) own_guide.store(column, sums.grad_guide);
  });

  if (!GRAD_PARAMETERS) return;
  const Index row = tile.number * GROUPS + tile.group;
  metric.put(grad_parameters, row, tile.head);
  if (EXPONENTIAL) EACH_GUIDE_CHANNEL(g) {
    const float inverse = metric.inverse_sigma[g];
    grad_parameters.term.put(row, first_guide + g, by_sigma[g] * inverse * inverse);
  }
}
