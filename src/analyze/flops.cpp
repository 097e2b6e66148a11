#include "analyze/flops.hpp"

namespace stepscope::analyze {

void FlopsTally::add(const store::ProcessLog&) {}

void FlopsTally::finish(Summary&) {}

}  // namespace stepscope::analyze
