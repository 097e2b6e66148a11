#include "base/units.hpp"

#include "base/utf8.hpp"
#include "present/terminal/table.hpp"
#include "support.hpp"

namespace stepscope::test {
namespace {

TEST(Units, PercentagesAreReadAsPeopleTypeThem) {
  for (const char* text : {"5%", "5 %", " 5.0% ", "+5%", "5\u00A0%", "5\u202F%", ".5e1%"}) {
    EXPECT_EQ(parse_percentage(text), 0.05) << text;
  }
  for (const char* text : {"", "%", "5", "0.05", "-5%", "nan%", "inf%", "5%%", "1,000%"}) {
    EXPECT_EQ(parse_percentage(text), std::nullopt) << text;
  }
}

TEST(Units, TimesOnBothSidesOf1970) {
  EXPECT_EQ(format_utc(1'769'874'300'123'999'999), "2026-01-31T15:45:00.123Z");
  EXPECT_EQ(format_utc(-1'000'000), "1969-12-31T23:59:59.999Z");
}

TEST(Units, StrayBytesAndControlsAreMadeVisible) {
  EXPECT_EQ(printable("é実🙂"), "é実🙂");
  EXPECT_EQ(printable("caf\xE9 \x9B \xC2\x9B \xC0\x80 \xED\xA0\x80 \xE5\xAE"),
            R"(caf\xe9 \x9b \x9b \xc0\x80 \xed\xa0\x80 \xe5\xae)");
}

TEST(Units, TextIsCutBetweenCharacters) {
  EXPECT_EQ(cut_text("実験", 5), "実");
  EXPECT_EQ(cut_text("実験", 6), "実験");
  EXPECT_EQ(shorten("実験結果", 6), "実験…");
  EXPECT_EQ(shorten("abcdef", 4), "abc…");
}

TEST(Units, ColumnsLineUpInEveryScript) {
  present::Table table("lr");
  for (const char* name : {"評価", "e\u0301t\u00E9", "тест"}) table.add({{name}, {"1"}});
  EXPECT_EQ(table.render(/*color=*/false), "評価  1\ne\u0301t\u00E9   1\nтест  1\n");
}

}  // namespace
}  // namespace stepscope::test
