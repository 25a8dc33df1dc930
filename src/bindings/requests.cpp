// Requests and their results.

#include "bindings/bindings.hpp"
#include "bindings/gil.hpp"
#include "bindings/ticket.hpp"
#include "runtime/decoding/grammar.hpp"

namespace shardwise::bindings {
namespace {

Progress wait_and_take(const Ticket& ticket, Request::Until event) {
  constexpr std::chrono::milliseconds kBetweenSignalChecks{10};
  WithoutGil released;
  while (!ticket.request().wait(event, kBetweenSignalChecks)) released.check_signals();
  return event == Request::Until::End ? ticket.request().take_all() : ticket.request().take();
}

auto as_array(std::vector<float>& values) {
  return nb::ndarray<nb::numpy, float, nb::ndim<1>>(values.data(), {values.size()});
}

auto draft_logits(const DraftReport& report) {
  std::vector<std::vector<std::pair<int32_t, float>>> all;
  for (const std::vector<TopLogit>& top : report.logits) {
    auto& pairs = all.emplace_back();
    for (const TopLogit& entry : top) pairs.emplace_back(entry.token, entry.logit);
  }
  return all;
}

/// Keeps the table's ownership in C++, so that the engine's thread can drop it without the GIL.
struct TokenTable {
  std::shared_ptr<TokenBytes> table = std::make_shared<TokenBytes>();

  explicit TokenTable(const std::vector<nb::bytes>& tokens) {
    for (const nb::bytes& token : tokens) table->bytes.emplace_back(token.c_str(), token.size());
  }
};

/// Likewise.
struct SharedNotifier {
  std::shared_ptr<Notifier> notifier = std::make_shared<Notifier>();
};

/// Likewise.
struct SharedRules {
  std::shared_ptr<const TokenRules> rules;
};

/// Likewise.
struct SharedGrammar {
  std::shared_ptr<const Grammar> grammar;
};

struct GrammarCompiler {
  std::shared_ptr<const GrammarVocabulary> vocabulary;
};

void bind_grammars(nb::module_& module) {
  const nb::class_<SharedGrammar> grammar(module, "Grammar");
  nb::class_<GrammarCompiler>(module, "GrammarCompiler")
      .def("__init__",
           [](GrammarCompiler* self, const std::string& library, const TokenTable& tokens) {
             const WithoutGil released;
             new (self) GrammarCompiler{std::make_shared<const GrammarVocabulary>(library, *tokens.table)};
           })
      .def("compile", [](const GrammarCompiler& compiler, const std::string& lark) {
        const WithoutGil released;
        return SharedGrammar{std::make_shared<const Grammar>(compiler.vocabulary, lark)};
      });
}

void bind_token_rules(nb::module_& module) {
  using Ids = std::vector<int32_t>;
  nb::class_<SharedRules>(module, "TokenRules")
      .def(
          "__init__",
          [](SharedRules* self, const std::vector<std::pair<Ids, float>>& biases, int ngram, Ids suppressed,
             Ids begin_suppressed, Ids forced_first, Ids forced_last) {
            TokenRules rules{.no_repeat_ngram_size = ngram,
                             .suppressed = std::move(suppressed),
                             .begin_suppressed = std::move(begin_suppressed),
                             .forced_first = std::move(forced_first),
                             .forced_last = std::move(forced_last)};
            for (const auto& [tokens, bias] : biases) rules.sequence_bias.push_back({tokens, bias});
            rules.normalize();
            new (self) SharedRules{std::make_shared<const TokenRules>(std::move(rules))};
          },
          nb::kw_only(), nb::arg("sequence_bias"), nb::arg("no_repeat_ngram_size"), nb::arg("suppressed"),
          nb::arg("begin_suppressed"), nb::arg("forced_first"), nb::arg("forced_last"));
}

using Features = nb::ndarray<const float, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

Image image_of(const nb::bytes& digest, const Features& given, int columns) {
  Image image{.digest = {digest.c_str(), digest.size()},
              .tokens = static_cast<int>(given.shape(1)),
              .columns = columns,
              .planes = static_cast<int>(given.shape(0))};
  const WithoutGil released;
  const size_t rows = given.shape(0) * given.shape(1);
  const size_t width = given.shape(2);
  const size_t stride = padded(static_cast<int>(width));
  std::vector<float> features(rows * stride);
  for (size_t row = 0; row < rows; ++row) std::copy_n(given.data() + row * width, width, &features[row * stride]);
  image.features = std::make_shared<const std::vector<float>>(std::move(features));
  return image;
}

void bind_images(nb::module_& module) {
  nb::class_<Image>(module, "Image")
      .def(
          "__init__",
          [](Image* self, const nb::bytes& digest, const Features& features, int columns) {
            new (self) Image(image_of(digest, features, columns));
          },
          nb::arg("digest"), nb::arg("features"), nb::arg("columns") = 0)
      .def_ro("tokens", &Image::tokens)
      .def_prop_ro("nbytes", [](const Image& image) { return sizeof(float) * image.features->size(); });
}

void bind_request_spec(nb::module_& module) {
  bind_images(module);
  nb::class_<SharedNotifier>(module, "Notifier")
      .def(nb::init<>())
      .def("fileno", [](const SharedNotifier& shared) { return shared.notifier->descriptor(); })
      .def("clear", [](const SharedNotifier& shared) { shared.notifier->clear(); });
  nb::class_<TokenTable>(module, "TokenTable").def(nb::init<const std::vector<nb::bytes>&>());
  nb::class_<SamplingOptions>(module, "SamplingOptions")
      .def_rw("temperature", &SamplingOptions::temperature)
      .def_rw("top_k", &SamplingOptions::top_k)
      .def_rw("top_p", &SamplingOptions::top_p)
      .def_rw("min_p", &SamplingOptions::min_p)
      .def_rw("repetition_penalty", &SamplingOptions::repetition_penalty)
      .def_rw("frequency_penalty", &SamplingOptions::frequency_penalty)
      .def_rw("presence_penalty", &SamplingOptions::presence_penalty);
  nb::enum_<HiddenStates>(module, "HiddenStates")
      .value("NONE", HiddenStates::None)
      .value("LAST", HiddenStates::Last)
      .value("ALL", HiddenStates::All);
  nb::enum_<Pooling>(module, "Pooling")
      .value("NONE", Pooling::None)
      .value("MEAN", Pooling::Mean)
      .value("MAX", Pooling::Max)
      .value("FIRST", Pooling::First)
      .value("LAST", Pooling::Last)
      .value("WEIGHTED_MEAN", Pooling::WeightedMean);
  nb::class_<RequestSpec>(module, "RequestSpec")
      .def(nb::init<>())
      .def("validate", &RequestSpec::validate)
      .def_rw("prompt", &RequestSpec::prompt)
      .def_prop_rw(
          "notifier",
          [](const RequestSpec& spec) {
            return spec.notifier ? std::optional(SharedNotifier{spec.notifier}) : std::nullopt;
          },
          [](RequestSpec& spec, const SharedNotifier& shared) { spec.notifier = shared.notifier; })
      .def_rw("rotary_length", &RequestSpec::rotary_length)
      .def_rw("padding", &RequestSpec::padding)
      .def_rw("scored_positions", &RequestSpec::scored_positions)
      .def_rw("hidden_states", &RequestSpec::hidden_states)
      .def_rw("pooling", &RequestSpec::pooling)
      .def_rw("pooled_from", &RequestSpec::pooled_from)
      .def_rw("keeps_cache", &RequestSpec::keeps_cache)
      .def_rw("past", &RequestSpec::past)
      .def_rw("past_length", &RequestSpec::past_length)
      .def_rw("position_ids", &RequestSpec::position_ids)
      .def_rw("token_types", &RequestSpec::token_types)
      .def("set_embeddings",
           [](RequestSpec& spec, const nb::ndarray<const float, nb::c_contig, nb::device::cpu>& values) {
             spec.embeddings.assign(values.data(), values.data() + values.size());
           })
      .def("add_image", [](RequestSpec& spec, int first, const Image& image) { spec.images.push_back({first, image}); })
      .def_rw("also_penalised", &RequestSpec::also_penalised)
      .def_rw("logit_bias", &RequestSpec::logit_bias)
      .def_rw("stops_span_prompt", &RequestSpec::stops_span_prompt)
      .def_rw("drops_first_space", &RequestSpec::drops_first_space)
      .def_rw("max_new_tokens", &RequestSpec::max_new_tokens, nb::arg().none())
      .def_rw("min_new_tokens", &RequestSpec::min_new_tokens)
      .def_rw("end_tokens", &RequestSpec::end_tokens)
      .def_rw("sampling", &RequestSpec::sampling)
      .def("follow", [](RequestSpec& spec, const SharedRules& shared) { spec.rules = shared.rules; })
      .def("constrain",
           [](RequestSpec& spec, const SharedGrammar& shared) {
             spec.grammar = shared.grammar;
             spec.grammar_digest = shared.grammar->digest();
           })
      .def_rw("adapter", &RequestSpec::adapter)
      .def_rw("cache_scope", &RequestSpec::cache_scope)
      .def_rw("seed", &RequestSpec::seed)
      .def_rw("draw", &RequestSpec::draw)
      .def_rw("logprobs", &RequestSpec::logprobs)
      .def_rw("top_logprobs", &RequestSpec::top_logprobs)
      .def_rw("keep_logits", &RequestSpec::keep_logits)
      .def_rw("fixed_drafts", &RequestSpec::fixed_drafts)
      .def("stop_at", [](RequestSpec& spec, std::vector<std::string> strings, const TokenTable& tokens) {
        spec.stop_strings = std::move(strings);
        spec.token_bytes = tokens.table;
      });
}

}  // namespace

void bind_requests(nb::module_& module) {
  bind_token_rules(module);
  bind_grammars(module);
  bind_request_spec(module);
  nb::enum_<Finish>(module, "Finish")
      .value("RUNNING", Finish::Running)
      .value("STOP", Finish::Stop)
      .value("LENGTH", Finish::Length)
      .value("CANCELLED", Finish::Cancelled);
  nb::class_<TokenLogprob>(module, "TokenLogprob")
      .def_ro("token", &TokenLogprob::token)
      .def_ro("logprob", &TokenLogprob::logprob);
  nb::class_<DraftReport>(module, "DraftReport")
      .def_ro("position", &DraftReport::position)
      .def_ro("tokens", &DraftReport::tokens)
      .def_prop_ro("logits", &draft_logits);
  nb::class_<Progress>(module, "Progress")
      .def_ro("tokens", &Progress::tokens)
      .def_ro("logprobs", &Progress::logprobs)
      .def_ro("top_logprobs", &Progress::top_logprobs)
      .def_ro("cached_tokens", &Progress::cached_tokens)
      .def_ro("drafted_tokens", &Progress::drafted_tokens)
      .def_ro("accepted_tokens", &Progress::accepted_tokens)
      .def_ro("drafts", &Progress::drafts)
      .def_ro("finish", &Progress::finish)
      .def_prop_ro("logits", [](Progress& progress) { return as_array(progress.logits); })
      .def_prop_ro("hidden", [](Progress& progress) { return as_array(progress.hidden); });
  nb::class_<Ticket>(module, "Ticket")
      .def_prop_ro("id", [](const Ticket& ticket) { return ticket.request().id(); })
      .def("take", [](const Ticket& ticket) { return ticket.request().take(); })
      .def("next", [](const Ticket& ticket) { return wait_and_take(ticket, Request::Until::NextToken); })
      .def("result", [](const Ticket& ticket) { return wait_and_take(ticket, Request::Until::End); })
      .def("cancel", [](const Ticket& ticket) { ticket.request().cancel(); });
}

}  // namespace shardwise::bindings
