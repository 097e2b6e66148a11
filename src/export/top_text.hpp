#pragma once

#include <cstddef>
#include <string>

#include "analyze/summary.hpp"

namespace stepscope::present {

struct Screen {
  std::size_t columns = 100;
  std::size_t rows = 1000;
  bool color = false;
};

/// One frame of `stepscope top`, cut to fit the screen.
std::string top_text(const analyze::Summary& summary, const Screen& screen);

}  // namespace stepscope::present
