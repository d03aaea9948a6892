// Where a pipeline's loops mostly wait for main memory and one image outgrows a thread's cache, each image is cut into
// runs of rows. The products on one run then fetch what the loops read for the next. The loops compute the rows at the
// edge of a cut again.
#pragma once

#include <span>
#include <vector>

#include "devices/cpu/regions/conv_rows.h"

namespace weft::cpu {

struct ImageCut {
  std::vector<Range> loops;     // the elements that each makes, counted within the image
  std::vector<ConvRows> calls;  // in the order of their steps
};

// Nothing if the pipeline with these steps should take whole images.
std::vector<ImageCut> cut_images(std::span<const Step> steps);

}  // namespace weft::cpu
