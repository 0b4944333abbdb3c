// The graph of a neighbour sampler.
#include "ops/graph/graph.h"
#include "ops/graph/node_ids.h"
#include "python_ext/bindings.h"

namespace pinion::python {

void bind_graphs(py::module_& module) {
  using graph::Graph;
  bind_record(module, "EdgeType", field("suffix", &Graph::EdgeType::suffix),
              field("source", &Graph::EdgeType::source), field("target", &Graph::EdgeType::target),
              field("weighted", &Graph::EdgeType::weighted),
              field("timed", &Graph::EdgeType::timed));
  bind_argument(module, "Edges", field("type", &Graph::Edges::type),
                field("sources", &Graph::Edges::sources), field("targets", &Graph::Edges::targets),
                field("weights", &Graph::Edges::weights), field("times", &Graph::Edges::times));
  bind_argument(module, "Seeds", field("type", &Graph::Seeds::type),
                field("ids", &Graph::Seeds::ids), field("times", &Graph::Seeds::times));
  bind_argument(module, "SamplingRules", field("replace", &graph::Rules::replace),
                field("disjoint", &graph::Rules::disjoint), field("last", &graph::Rules::last),
                field("induced", &graph::Rules::induced));
  bind_argument(module, "ExcludedEdges", field("type", &Graph::Excluded::type),
                field("sources", &Graph::Excluded::sources),
                field("targets", &Graph::Excluded::targets));
  bind_argument(module, "SamplingOptions", field("rules", &Graph::Options::rules),
                field("strictly_before", &Graph::Options::strictly_before),
                field("time_window", &Graph::Options::time_window),
                field("excluded", &Graph::Options::excluded));
  bind_result(module, "Nodes", field("keys", &Graph::Nodes::keys),
              field("kind", &Graph::Nodes::kind));
  bind_result(module, "SampledNodes", field("nodes", &Graph::SampledNodes::nodes),
              field("batch", &Graph::SampledNodes::batch),
              field("counts", &Graph::SampledNodes::counts));
  bind_result(module, "SampledEdges", field("edge_index", &Graph::SampledEdges::edge_index),
              field("ids", &Graph::SampledEdges::ids),
              field("counts", &Graph::SampledEdges::counts));
  bind_result(module, "Sampled", field("nodes", &Graph::Sampled::nodes),
              field("edges", &Graph::Sampled::edges));
  bind_result(module, "ListedEdges", field("ends", &Graph::ListedEdges::ends),
              field("weights", &Graph::ListedEdges::weights),
              field("times", &Graph::ListedEdges::times),
              field("time_kind", &Graph::ListedEdges::time_kind));
  bind_result(module, "ListedGraph", field("nodes", &Graph::Listed::nodes),
              field("edges", &Graph::Listed::edges));
  bind_record(module, "SentEdges", field("count", &Graph::SentEdges::count),
              field("time_type", &Graph::SentEdges::time_type),
              field("parts", &Graph::SentEdges::parts));
  bind_record(module, "SentGraph", field("nodes", &Graph::Sent::nodes),
              field("types", &Graph::Sent::types), field("edges", &Graph::Sent::edges));
  py::class_<Graph, std::shared_ptr<Graph>>(module, "Graph")
      .def(py::init(blocking(&Graph::create)), "node_types"_a, "edge_types"_a)
      .def("add", blocking(&Graph::add), "edges"_a)
      .def("sample", blocking(&Graph::sample), "seeds"_a, "fanouts"_a, "draws"_a, "options"_a)
      .def("nodes", blocking(&Graph::nodes), "node_type"_a)
      .def("listed", blocking(&Graph::list))
      .def("send", blocking(&Graph::send), "share"_a)
      .def_static("receive", blocking(&Graph::receive), "sent"_a);
  module.def("check_column", blocking(&graph::check_column), "column"_a, "name"_a);
  module.def("check_window", blocking(&graph::check_window), "window"_a);
}

}  // namespace pinion::python
