// Enlarges a picture with the demo's model, which CMakeLists.txt compiles to a C library.
// The library takes one size, so a picture of any size goes through it in tiles.

#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

#include <opencv2/core.hpp>
#include <opencv2/imgcodecs.hpp>

#include "upscaler.h"

const int SIDE = static_cast<int>(upscaler_inputs[0].shape[3]);
const int SCALE = static_cast<int>(upscaler_outputs[0].shape[3]) / SIDE;
const int HALO = 8;  // input pixels that a tile's edge may spoil
const int STEP = SIDE - 2 * HALO;

// The channels of a tensor that holds them one above the other. They share its memory.
std::vector<cv::Mat> planes(const cv::Mat &tensor) {
    int rows = tensor.rows / 3;
    return {tensor.rowRange(0, rows), tensor.rowRange(rows, 2 * rows), tensor.rowRange(2 * rows, 3 * rows)};
}

cv::Mat upscaled_tile(upscaler_context *context, const cv::Mat &tile) {
    cv::Mat x(3 * SIDE, SIDE, CV_32F);
    cv::Mat y(3 * SIDE * SCALE, SIDE * SCALE, CV_32F);
    cv::split(tile, planes(x).data());
    const void *inputs[] = {x.data};
    void *outputs[] = {y.data};
    if (upscaler_run(context, inputs, outputs) != 0) throw std::runtime_error(upscaler_last_error(context));
    cv::Mat result;
    cv::merge(planes(y), result);
    return result;
}

cv::Mat upscaled(upscaler_context *context, const cv::Mat &picture) {
    cv::Mat padded;
    picture.convertTo(padded, CV_32F, 1.0 / 255);
    cv::copyMakeBorder(padded, padded, HALO, SIDE, HALO, SIDE, cv::BORDER_REPLICATE);
    cv::Mat result(picture.size() * SCALE, CV_8UC3);
    for (int top = 0; top < picture.rows; top += STEP) {
        for (int left = 0; left < picture.cols; left += STEP) {
            cv::Mat tile = upscaled_tile(context, padded(cv::Rect(left, top, SIDE, SIDE)));
            cv::Rect place = cv::Rect(left * SCALE, top * SCALE, STEP * SCALE, STEP * SCALE) & cv::Rect({}, result.size());
            tile(cv::Rect({HALO * SCALE, HALO * SCALE}, place.size())).convertTo(result(place), CV_8U, 255);
        }
    }
    return result;
}

int main(int count, char **arguments) try {
    if (count != 3) throw std::runtime_error("usage: upscale INPUT OUTPUT");
    cv::Mat picture = cv::imread(arguments[1]);
    if (picture.empty()) throw std::runtime_error("cannot read the picture");
    std::unique_ptr<upscaler_context, decltype(&upscaler_destroy)> context(upscaler_create(0), upscaler_destroy);
    if (!context) throw std::runtime_error("memory is short, or the model was compiled for another CPU");
    if (!cv::imwrite(arguments[2], upscaled(context.get(), picture))) throw std::runtime_error("cannot write the result");
    return 0;
} catch (const std::exception &fault) {
    std::cerr << fault.what() << "\n";
    return 1;
}
