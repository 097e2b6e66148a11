#include "steps/join.hpp"

#include <cmath>
#include <future>
#include <thread>

namespace stepscope::steps {

/// Some of the ranks, which one thread reads in turns. In a turn each rank adds its rows to a
/// table, as far as a bound that is set when the table is full. The rows up to that bound are then
/// whole.
class RankGroup {
 public:
  using Place = RankLog::Place;
  using Entry = std::pair<Place, StepRow>;

  RankGroup(std::span<RankLog* const> ranks, std::size_t rows) : ranks_(ranks), most_rows_(rows) {
    for (RankLog* rank : ranks_) rank->group_ = this;
  }

  /// The next stretch of steps. It is empty only at the end.
  std::vector<Entry> read() {
    bound_.reset();
    table_.reserve(most_rows_);
    for (RankLog* rank : ranks_) take_turn(*rank);
    const auto whole =
        bound_ ? std::ranges::upper_bound(table_, *bound_, {}, &Entry::first) : table_.end();
    std::vector<Entry> beyond(whole, table_.end());
    table_.erase(whole, table_.end());
    return std::exchange(table_, std::move(beyond));
  }

  /// False if the row lies beyond the bound.
  bool add(Place place, const StepRow& row) {
    if (bound_ && place > *bound_) return false;
    while (next_ < table_.size() && table_[next_].first < place) ++next_;
    if (next_ < table_.size() && table_[next_].first == place) {
      table_[next_++].second.add_rank(row);
      // The table is larger than the cache, and the next row is wanted after one more step is read.
      const auto* coming = reinterpret_cast<const char*>(table_.data() + next_);
      for (std::size_t at = 0; next_ < table_.size() && at < sizeof(Entry); at += 64) {
        __builtin_prefetch(coming + at, 1);
      }
      return true;
    }
    const bool is_last = next_ == table_.size();
    (is_last ? table_ : missing_).emplace_back(place, row);
    if (table_.size() + missing_.size() >= (is_last ? 1 : 2) * most_rows_) bound_ = place;
    return true;
  }

 private:
  void take_turn(RankLog& rank) {
    next_ = 0;
    auto& ahead = rank.ahead_;
    while (!ahead.empty() && add(ahead.front().first, ahead.front().second)) ahead.pop_front();
    while (ahead.empty() && rank.advance()) {
    }
    if (ranks_.size() > 1) rank.rest();
    const auto added = table_.insert(table_.end(), missing_.begin(), missing_.end());
    std::ranges::inplace_merge(table_, added, {}, &Entry::first);
    missing_.clear();
  }

  std::span<RankLog* const> ranks_;
  std::size_t most_rows_;
  std::vector<Entry> table_;
  std::vector<Entry> missing_;  ///< Steps of this turn that the earlier ranks lack.
  std::size_t next_ = 0;        ///< How far this turn has come in the table.
  std::optional<Place> bound_;
};

namespace {

/// A group's rows, one at a time. The next stretch is read in the background.
class GroupRows {
 public:
  GroupRows(std::span<RankLog* const> ranks, std::size_t rows, bool has_thread)
      : group_(ranks, rows),
        // With both policies, a thread that cannot be started leaves the work to `get`.
        policy_(has_thread ? std::launch::async | std::launch::deferred : std::launch::deferred),
        coming_(std::async(policy_, &RankGroup::read, &group_)) {}

  /// Null at the end.
  RankGroup::Entry* front() {
    if (next_ == rows_.size() && coming_.valid()) {
      rows_ = std::vector<RankGroup::Entry>();
      rows_ = coming_.get();
      next_ = 0;
      if (!rows_.empty()) coming_ = std::async(policy_, &RankGroup::read, &group_);
    }
    return next_ < rows_.size() ? &rows_[next_] : nullptr;
  }
  void pop() { ++next_; }

 private:
  RankGroup group_;
  std::launch policy_;
  std::future<std::vector<RankGroup::Entry>> coming_;  // Waits for its thread as it is destroyed.
  std::vector<RankGroup::Entry> rows_;
  std::size_t next_ = 0;
};

}  // namespace

void RankLog::on_step(const StepRow& row) {
  on_rank_step(row);
  if (!row.is_complete() || group_ == nullptr) return;
  place_ = {place_.pass + (row.number <= place_.number ? 1 : 0), row.number};
  if (!ahead_.empty() || !group_->add(place_, row)) ahead_.emplace_back(place_, row);
}

void join_ranks(std::span<RankLog* const> ranks, const std::function<void(const StepRow&)>& visit) {
  constexpr std::size_t kMostThreads = 4;
  const std::size_t count = std::clamp<std::size_t>(
      std::min<std::size_t>(std::thread::hardware_concurrency(), ranks.size() / 2), 1,
      kMostThreads);
  // Each turn opens a rank's file again, so a large job takes longer turns.
  const std::size_t rows = std::clamp<std::size_t>(12 * ranks.size(), 512, 12'288);
  std::deque<GroupRows> groups;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t begin = i * ranks.size() / count;
    groups.emplace_back(ranks.subspan(begin, (i + 1) * ranks.size() / count - begin), rows,
                        count > 1);
  }
  for (;;) {
    RankGroup::Entry* first = nullptr;
    for (GroupRows& group : groups) {
      RankGroup::Entry* entry = group.front();
      if (entry != nullptr && (first == nullptr || entry->first < first->first)) first = entry;
    }
    if (first == nullptr) return;
    for (GroupRows& group : groups) {
      const RankGroup::Entry* entry = group.front();
      if (entry == nullptr || entry->first != first->first) continue;
      if (entry != first) first->second.add_rank(entry->second);
      group.pop();
    }
    visit(first->second);
  }
}

void align_clock(ProcessLog& log, const ProcessLog& first) {
  constexpr double kLeastSkewNs = 1e9;  // Less may be a real lead, and changes no verdict.
  if (log.process.host == first.process.host) return;
  const std::map first_ends(first.first_step_ends.begin(), first.first_step_ends.end());
  std::vector<double> leads_ns;
  for (const auto& [number, end_ns] : log.first_step_ends) {
    if (const auto same = first_ends.find(number); same != first_ends.end()) {
      leads_ns.push_back(static_cast<double>(log.wall_ns_at(end_ns)) -
                         static_cast<double>(first.wall_ns_at(same->second)));
    }
  }
  if (leads_ns.empty()) return;
  std::ranges::sort(leads_ns);
  const double lead_ns = (leads_ns[(leads_ns.size() - 1) / 2] + leads_ns[leads_ns.size() / 2]) / 2;
  if (std::abs(lead_ns) < kLeastSkewNs) return;
  log.process.wall_ns = wrapping_subtract(log.process.wall_ns, whole_number(lead_ns));
}

}  // namespace stepscope::steps
