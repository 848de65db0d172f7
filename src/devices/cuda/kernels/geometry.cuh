#pragma once

// Where the windows of a convolution or pool lie in the input. There are always three spatial
// axes, DepthAxis, HeightAxis and WidthAxis; those that the operator lacks have size 1. An axis's
// pitch, and kBatchPitch, are strides of the input.

constexpr int kTaps = DepthAxis::kWindow * HeightAxis::kWindow * WidthAxis::kWindow;

/// A place in the input, or a distance between two.
struct Point {
  index_t depth;
  index_t height;
  index_t width;
  index_t offset;
};

INLINE Point point_at(const Arguments& arguments, index_t depth, index_t height, index_t width) {
  return {depth, height, width,
          depth * DepthAxis::pitch(arguments) + height * HeightAxis::pitch(arguments) +
              width * WidthAxis::pitch(arguments)};
}

template <class Axis>
INLINE index_t take_origin(const Arguments& arguments, count_t& position) {
  const index_t coordinate = position % Axis::outputs(arguments);
  position = position / Axis::outputs(arguments);
  return coordinate * Axis::kStride - Axis::before(arguments);
}

/// The first corner of the window that gives a row of the output.
INLINE Point window_origin(const Arguments& arguments, count_t row) {
  const index_t width = take_origin<WidthAxis>(arguments, row);
  const index_t height = take_origin<HeightAxis>(arguments, row);
  const index_t depth = take_origin<DepthAxis>(arguments, row);
  Point origin = point_at(arguments, depth, height, width);
  origin.offset += index_t(row) * kBatchPitch;
  return origin;
}

/// How far a tap, which is less than kTaps, lies from that corner.
INLINE Point tap_distance(const Arguments& arguments, uint32 tap) {
  const uint32 line = tap / WidthAxis::kWindow;
  const uint32 plane = DepthAxis::kWindow == 1 ? 0 : line / HeightAxis::kWindow;
  return point_at(arguments, plane * DepthAxis::kDilation,
                  line % HeightAxis::kWindow * HeightAxis::kDilation,
                  tap % WidthAxis::kWindow * WidthAxis::kDilation);
}

template <class Axis>
INLINE bool is_inside(const Arguments& arguments, index_t coordinate) {
  return !Axis::kPadded || count_t(coordinate) < count_t(Axis::inputs(arguments));
}

INLINE bool is_inside(const Arguments& arguments, const Point& origin, const Point& tap) {
  return is_inside<DepthAxis>(arguments, origin.depth + tap.depth) &
         is_inside<HeightAxis>(arguments, origin.height + tap.height) &
         is_inside<WidthAxis>(arguments, origin.width + tap.width);
}
