//! Graphs that are wrong, or too large for a limit or a quota.

use std::time::{Duration, Instant};

use ork_client::graph::DataType::{F16, F32, I32, I64};
use ork_client::graph::{Graph, MAX_NODES, Memory, Norm, Operator, RegionId};
use ork_client::{ErrorKind, Options};

use crate::known_layer::{self, Sizes};
use crate::support::{assert_fails, connect, cpu_daemon};

const SMALL: Sizes = Sizes { head: 64, heads: 2, kv_heads: 1, hidden: 64, context: 32, tokens: 2 };
const MIB: usize = 1 << 20;

#[test]
fn a_refusal_names_the_node_and_the_cause() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let layer = known_layer::layer(&client, SMALL);
    type Mistake = fn(&mut Graph);
    let mistakes: [(Mistake, &str); 7] = [
        (
            |it| it.nodes[0].inputs[0].offset = 4,
            "node 0 (norm): input 0: 1024 bytes at offset 4 lie outside",
        ),
        (
            |it| it.nodes[1].inputs[1].memory = Memory::Region(RegionId(99)),
            "node 1 (arithmetic): input 1: this session has no region 99",
        ),
        (
            |it| it.nodes[2].output.layout.strides[1] = 0,
            "node 2 (matmul): the output overlaps itself",
        ),
        (
            |it| it.nodes[9].inputs[3].layout.sizes[0] = 16,
            "node 9 (attention): the mask is f16 [16, 2, 1, 1]",
        ),
        (
            |it| it.nodes[0].operator = Operator::Norm { kind: Norm::Rms, epsilon: f32::NAN },
            "node 0 (norm): epsilon is NaN",
        ),
        (
            |it| it.nodes.swap(0, 1),
            "node 0 (arithmetic): input 0 is a temporary that nothing has written",
        ),
        (
            |it| it.nodes[3].inputs = vec![it.nodes[3].output; 20],
            "node 3 (matmul): it has more than 7 inputs",
        ),
    ];
    for (mistake, cause) in mistakes {
        let mut graph = layer.graph(Options::default());
        mistake(&mut graph);
        assert_fails(client.prepare(&graph), ErrorKind::Invalid, cause);
    }
}

#[test]
fn an_unknown_parameter_is_refused_with_its_node() {
    let node = |operator| serde_json::json!([operator, [], [{"temporary": 0}, 0, "f32", [1, 1, 1, 1], [4, 4, 4, 4]]]);
    let nodes =
        [serde_json::json!("copy"), serde_json::json!({"concat": {"axis": 0, "wrap": true}})]
            .map(node);
    let description =
        rmp_serde::to_vec_named(&serde_json::json!({"temporaries": [4], "nodes": nodes}));
    let error = ork_protocol::decode::<Graph>(&description.unwrap()).unwrap_err().to_string();
    assert!(error.starts_with("node 1: unknown field `wrap`"), "{error}");
}

#[test]
fn a_bad_index_of_the_clients_is_refused_before_anything_is_written() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let [mut x, mut ids] = [(); 2].map(|()| client.region(64).unwrap());
    x.as_mut_slice::<f32>().fill(1.0);
    let (mut graph, table) = (Graph::default(), x.view(F32, 0, &[4, 4]));
    graph.add(Operator::Scale { factor: 2.0, offset: 0.0 }, &[table], table);
    graph.compute(Operator::Gather, &[table, ids.view(I64, 0, &[2])], &[4, 2]);
    let graph = client.prepare(&graph).unwrap();
    for id in [4, -1, 1 << 32, i64::MIN] {
        ids.as_mut_slice()[1] = id;
        let cause = format!("node 1 (gather): id {id} is out of range: the table has 4 rows");
        assert_fails(graph.run(&[&x, &ids]), ErrorKind::Invalid, &cause);
        assert_eq!(x.as_mut_slice::<f32>(), [1.0; 16]);
    }
}

#[test]
fn a_bad_index_that_the_graph_computes_fails_the_run() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let mut x = client.region(64).unwrap();
    let mut graph = Graph::default();
    let ids = graph.temporary(I32, &[1]);
    graph.add(Operator::Copy, &[x.view(F32, 0, &[1])], ids);
    graph.compute(Operator::Gather, &[x.view(F32, 0, &[4, 4]), ids], &[4]);
    let graph = client.prepare(&graph).unwrap();
    x.as_mut_slice()[0] = 7f32;
    assert_fails(graph.run(&[&x]), ErrorKind::Invalid, "node 1 (gather): id 7 is out of range");
    x.as_mut_slice()[0] = 3f32;
    graph.run(&[&x]).unwrap();
}

#[test]
fn a_graph_runs_only_while_its_weights_and_regions_are_there() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let mut layer = known_layer::layer(&client, SMALL);
    let graph = client.prepare(&layer.graph(Options::default())).unwrap();
    assert_fails(graph.run(&layer.regions()[1..]), ErrorKind::Invalid, "not among those given");
    layer.weights.pop();
    assert_fails(graph.run(&layer.regions()), ErrorKind::Invalid, "this session has no weight");
    assert!(layer.y.as_mut_slice::<f32>().iter().all(|&value| value == 0.0));
}

#[test]
fn a_graph_past_the_stated_size_is_refused_and_one_at_it_is_prepared() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let region = client.region(8).unwrap();
    let mut graph = Graph::default();
    graph.add(Operator::Copy, &[region.view(F32, 0, &[1])], region.view(F32, 4, &[1]));
    let start = Instant::now();
    for (count, cause) in
        [(MAX_NODES + 1, "more than 32768 nodes"), (MAX_NODES * 6, "over the limit of 8388608")]
    {
        graph.nodes.resize(count, graph.nodes[0].clone());
        assert_fails(client.prepare(&graph), ErrorKind::Limit, cause);
    }
    graph.nodes.truncate(MAX_NODES);
    client.prepare(&graph).unwrap().run(&[&region]).unwrap();
    // Work that grew with the square of the nodes would take many minutes.
    assert!(start.elapsed() < Duration::from_secs(120));
}

#[test]
fn nodes_temporaries_ids_and_work_have_quotas() {
    let daemon = cpu_daemon(
        "limits = { region_memory = '16 MiB', id_memory = '1 MiB', per_user = { graph_nodes = 30, queued_work = 5000000 } }",
    );
    let client = connect(&daemon);
    let layer = known_layer::layer(&client, SMALL);
    let first = client.prepare(&layer.graph(Options::default())).unwrap();
    let again = || client.prepare(&layer.graph(Options::default()));
    assert_fails(again(), ErrorKind::Limit, "limits.per_user.graph_nodes");
    drop(first);
    drop(again().unwrap());

    // A stride of 0 makes any amount of work from four bytes.
    let region = client.region(4).unwrap();
    let repeated = |ty, sizes: [usize; 4]| {
        let mut view = region.view(ty, 0, &sizes);
        view.layout.strides = [0; 4];
        view
    };
    let one_node = |operator, inputs: &[_], sizes: &[usize]| {
        let mut graph = Graph::default();
        graph.compute(operator, inputs, sizes);
        client.prepare(&graph).and_then(|graph| graph.run(&[&region]))
    };
    let (long, ids) = (repeated(F32, [6 * MIB, 1, 1, 1]), repeated(I32, [MIB, 1, 1, 1]));
    assert_fails(
        one_node(Operator::Hadamard, &[repeated(F32, [4, 4 * MIB, 1, 1])], &[4, 4 * MIB]),
        ErrorKind::Limit,
        "limits.per_user.queued_work",
    );
    assert_fails(
        one_node(Operator::Copy, &[long], &[6 * MIB]),
        ErrorKind::Limit,
        "temporaries: no room",
    );
    assert_fails(
        one_node(Operator::Gather, &[repeated(F32, [1; 4]), ids], &[1, MIB]),
        ErrorKind::Limit,
        "limits.id_memory",
    );
    let regions: usize = layer.regions().map(ork_client::Region::size).iter().sum();
    assert!(client.status().unwrap().memory.region_bytes < regions + 2 * MIB, "an arena was kept");
}

#[test]
fn a_sparse_region_counts_only_as_far_as_graphs_touch_it() {
    let daemon = cpu_daemon("limits.region_memory = '8 MiB'");
    let client = connect(&daemon);
    assert_fails(client.region(64 * MIB), ErrorKind::Limit, "limits.region_memory");
    assert_fails(client.sparse_region(512 * MIB), ErrorKind::Limit, "limits.region_memory");
    let (cache, mut input) =
        (client.sparse_region(64 * MIB).unwrap(), client.region(4096).unwrap());
    let (rows, width) = (cache.view(F16, 0, &[512, 65536]), 512);
    let mut graph = Graph::default();
    graph.add(Operator::Scatter, &[input.view(F32, 4, &[width]), input.view(I32, 0, &[1])], rows);
    graph.compute(Operator::SumRows, &[rows.part(1, 0..1024)], &[1, 1024]);
    let prepared = client.prepare(&graph).unwrap();
    let used = || client.status().unwrap().memory.region_bytes;
    let before = used();
    assert!((2 * MIB..3 * MIB).contains(&before), "{before}");

    let mut too_much = Graph::default();
    for first in (0..16_384).step_by(1024) {
        too_much.compute(Operator::SumRows, &[rows.part(1, first..first + 1024)], &[1, 1024]);
    }
    assert_fails(client.prepare(&too_much), ErrorKind::Limit, "limits.region_memory");
    assert_eq!(used(), before, "a refused graph is not charged for");

    let mut write = |row: i32| {
        input.as_mut_slice()[0] = row;
        prepared.run(&[&cache, &input])
    };
    for (row, more) in [(5, 0), (60_000, 64 << 10), (60_001, 64 << 10)] {
        write(row).unwrap();
        assert_eq!(used(), before + more);
    }
    assert_fails(
        (0..1024).try_for_each(|it| write(64 * it).map(drop)),
        ErrorKind::Limit,
        "limits.region_memory",
    );
    graph.compute(Operator::SumRows, &[rows], &[1, 65536]);
    assert_fails(client.prepare(&graph), ErrorKind::Limit, "limits.region_memory");
    drop((prepared, cache));
    assert!(used() < 2 * MIB);
}

#[test]
fn a_transposed_cache_of_a_long_context_can_be_written() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let (cells, last) = (1 << 26, (1 << 26) - 1);
    let (mut cache, mut input) =
        (client.sparse_region(4 * cells).unwrap(), client.region(64).unwrap());
    input.as_mut_slice::<f32>()[0] = 7.0;
    input.as_mut_slice::<i32>()[1] = last;
    let mut graph = Graph::default();
    let inputs = [input.view(F32, 0, &[1]), input.view(I32, 4, &[1])];
    graph.add(Operator::Scatter, &inputs, cache.view(F32, 0, &[1, cells]));
    client.prepare(&graph).unwrap().run(&[&cache, &input]).unwrap();
    assert_eq!(cache.as_mut_slice::<f32>()[cells - 2..], [0.0, 7.0]);
}
