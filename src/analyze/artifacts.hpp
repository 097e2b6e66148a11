// What a run used and made.
#pragma once

#include <set>
#include <tuple>
#include <vector>

#include "store/artifact_note.hpp"

namespace stepscope::store {
struct ProcessLog;
}

namespace stepscope::analyze {

struct Artifact {
  int attempt = 0;
  int rank = 0;
  store::ArtifactNote note;
};

/// What several ranks recorded alike, or several attempts used alike, is listed once.
class ArtifactList {
 public:
  void add(const store::ProcessLog& log);
  /// In the order of `add`, and then by time.
  std::vector<Artifact> take() { return std::move(artifacts_); }

 private:
  using Identity =
      std::tuple<bool, std::string, std::string, int, std::int64_t, std::int64_t, std::int64_t>;
  static Identity identity_of(const Artifact& artifact);

  std::vector<Artifact> artifacts_;
  std::set<Identity> seen_;
};

}  // namespace stepscope::analyze
